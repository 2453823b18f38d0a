"""Keep tensors that are slow to make between runs, under a hash of all that decides them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.work_files import load_work, save_work
from surgery.common.digests import fingerprint
from surgery.common.disk import cache_folder
from surgery.common.progress import say
from surgery.common.versions import versions


def stored(
    folder: str,
    causes: Any,
    make: Callable[[], Sequence[Tensor]],
    is_whole: Callable[[list[Tensor]], bool] = lambda _: True,
) -> list[Tensor]:
    """What `make` gives, or gave in an earlier run. A result that was cut short is not kept."""
    path = cache_folder() / folder / f"{fingerprint(causes, versions())}.safetensors"
    with suppress(SafetensorError, OSError):
        found = load_work(path)
        return [found[str(place)] for place in range(len(found))]
    made = [tensor.clone() for tensor in make()]
    try:
        if is_whole(made):
            save_work({str(place): tensor for place, tensor in enumerate(made)}, path)
    except OSError as error:
        say(f"Warning: a result could not be kept for reuse ({error}). Set SURGERY_CACHE to another folder.")
    return made
