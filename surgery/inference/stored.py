"""Keep tensors that are slow to make between runs, under a hash of all that decides them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.output import sync
from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.digests import fingerprint
from surgery.common.progress import say


def cache_folder() -> Path:
    root = os.environ.get("SURGERY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "surgery")
    return Path(root).expanduser()


def read_stored(path: Path) -> dict[str, Tensor] | None:
    """None if it is missing or damaged."""
    with suppress(SafetensorError, OSError):
        return load_tensors(path)
    return None


def store(tensors: dict[str, Tensor], path: Path) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(tensors, draft)
        sync(draft)
        draft.replace(path)
    except OSError as error:
        say(f"Warning: a result could not be kept for reuse ({error}). Set SURGERY_CACHE to another folder.")
        with suppress(OSError):
            draft.unlink()


def stored(folder: str, causes: Any, make: Callable[[], list[Tensor]]) -> list[Tensor]:
    path = cache_folder() / folder / f"{fingerprint(causes)}.safetensors"
    if (tensors := read_stored(path)) is None:
        tensors = {str(place): tensor.clone() for place, tensor in enumerate(make())}
        store(tensors, path)
    return [tensors[str(place)] for place in range(len(tensors))]
