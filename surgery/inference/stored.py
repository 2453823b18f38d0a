"""Keep tensors that are slow to make between runs, under a hash of all that decides them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.digests import fingerprint
from surgery.common.disk import replacing
from surgery.common.progress import say
from surgery.common.versions import versions


def cache_folder() -> Path:
    root = os.environ.get("SURGERY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "surgery")
    return Path(root).expanduser()


def stored(
    folder: str,
    causes: Any,
    make: Callable[[], list[Tensor]],
    is_whole: Callable[[list[Tensor]], bool] = lambda _: True,
) -> list[Tensor]:
    """What `make` gives, or gave in an earlier run. A result that was cut short is not kept."""
    path = cache_folder() / folder / f"{fingerprint(causes, versions())}.safetensors"
    with suppress(SafetensorError, OSError):
        found = load_tensors(path)
        return [found[str(place)] for place in range(len(found))]
    made = [tensor.clone() for tensor in make()]
    try:
        if is_whole(made):
            with replacing(path) as draft:
                save_tensors({str(place): tensor for place, tensor in enumerate(made)}, draft)
    except OSError as error:
        say(f"Warning: a result could not be kept for reuse ({error}). Set SURGERY_CACHE to another folder.")
    return made
