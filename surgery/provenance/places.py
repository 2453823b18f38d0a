"""Name a model for others to read, and find it again. Only the user's cache has its path. No torch."""

import os
from contextlib import suppress
from pathlib import Path

from surgery.checkpoint.files import CONFIG, Checkpoint
from surgery.common.disk import cache_folder, replacing
from surgery.errors import SurgeryError
from surgery.settings.fields import weighted_sources


def describe(model: Checkpoint) -> dict[str, str | None]:
    if not model.revision:
        with suppress(OSError), replacing(_note(model.fingerprint)) as draft:
            draft.write_bytes(bytes(model.folder))
    name = model.name if model.revision else f"./{model.folder.name}"
    return {"model": name, "revision": model.revision, "fingerprint": model.fingerprint}


def find(model: str, revision: str | None, fingerprint: str | None, near: Path = Path()) -> Checkpoint:
    """A local model is looked for where it last was, in the folder `near`, and in the current one."""
    if revision or not fingerprint:
        return Checkpoint.locate(model, revision)
    folders = [near / model, Path(model)]
    with suppress(OSError):
        folders.insert(0, Path(os.fsdecode(_note(fingerprint).read_bytes())))
    for folder in folders:
        with suppress(OSError, SurgeryError):
            if (folder / CONFIG).is_file() and (
                found := Checkpoint.locate(folder)
            ).fingerprint == fingerprint:
                return found
    raise SurgeryError(f"The model {model} has moved, or its weights or config have changed.")


def relative(data: str | list[str]) -> list[str]:
    """The texts of --data, with their weights, from the current folder."""
    sources = [(os.path.relpath(n) if Path(n).is_absolute() else n, w) for n, w in weighted_sources(data)]
    return [name if weight == 1 else f"{name}={weight}" for name, weight in sources]


def _note(fingerprint: str) -> Path:
    return cache_folder() / "places" / Path(fingerprint).name
