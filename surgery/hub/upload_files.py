"""The files that a push sends: an allow-list of an output's, without local paths. No torch."""

from fnmatch import fnmatchcase
from pathlib import Path

from surgery.checkpoint.files import (
    CARD,
    CONFIG,
    INDEX,
    LICENCES,
    RECORD,
    SIDE_FILES,
    SINGLE_FILE,
    Checkpoint,
)
from surgery.common.json_yaml import json_text, read_json
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.provenance.evaluations import still_valid
from surgery.reporting import card

PICTURES = ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp"
# Whatever transformers might read in place of what is sent, or beside it.
SHADOWS = "model*.safetensors*", "pytorch_model*.bin*", "adapter_config.json", "adapter_model.*"

UploadFiles = dict[str, Path | bytes]


def pack(folder: Path) -> UploadFiles:
    record = provenance.read_record(folder)
    if "stages" not in record:
        raise SurgeryError(f"{folder} has no {RECORD} of a model. Give a local model that surgery wrote.")
    if record.get("evaluations") and not record["stages"][-1].get("gguf"):
        record = still_valid(record, Checkpoint.locate(folder))
    text = (folder / CARD).read_text("utf-8-sig") if (folder / CARD).exists() else card.render_card(record)
    text = card.with_evaluations(text, record)

    gguf = record["stages"][-1].get("gguf")
    names = {gguf} if gguf else {CONFIG, *_weights(folder)}
    names |= {name for name in record["files"] if name.endswith(".py")}
    names |= {
        p.relative_to(folder).as_posix() for each in SIDE_FILES for p in folder.glob(each) if p.is_file()
    }
    names |= {path.name for path in folder.iterdir() if path.suffix in PICTURES and path.name in text}
    for name in sorted({*names, CARD} if (folder / CARD).exists() else names):
        if (folder / name).resolve() != folder / name or ".." in Path(name).parts or Path(name).is_absolute():
            raise SurgeryError(
                f"{folder / name} leads elsewhere, and links are never sent. Copy the file in."
            )
        if not (folder / name).is_file():
            raise SurgeryError(f"{folder} lacks {name}, so it would not load. Make the output again.")
    public = json_text(provenance.published(record))
    return {name: folder / name for name in sorted(names)} | {CARD: text.encode(), RECORD: public.encode()}


def shadowing(remote: list[str], upload: UploadFiles) -> list[str]:
    """The repo's files that would change how the upload loads. Nothing shadows a GGUF file."""
    patterns = {*SHADOWS, *SIDE_FILES} - set(LICENCES) if CONFIG in upload else set()
    return [
        name
        for name in remote
        if name not in upload
        and any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)
    ]


def _weights(folder: Path) -> set[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return {SINGLE_FILE}
    return {INDEX, *map(str, read_json(folder / INDEX).get("weight_map", {}).values())}
