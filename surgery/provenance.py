"""surgery.json: what made a checkpoint. Loading never needs it. No torch."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import surgery
from surgery.checkpoint.output import list_files
from surgery.checkpoint.source import RECORD, Source
from surgery.documents import read_json, write_json
from surgery.errors import SurgeryError

FORMAT_VERSION = 1


def earlier_stages(source: Source) -> list[dict[str, Any]]:
    """The stages that made `source`, if it is one of our outputs."""
    source.side_files()
    if not (source.folder / RECORD).is_file():
        return []
    record = read_json(source.folder / RECORD)
    if record.get("format_version", 1) > FORMAT_VERSION:
        raise SurgeryError(f"{source.name} has a {RECORD} from a later version. Upgrade surgery.")
    return list(record.get("stages", []))


def describe_source(source: Source) -> dict[str, str | None]:
    return {"model": source.name if source.revision else str(source.folder), "revision": source.revision}


def describe_stage(verb: str, source: Source, settings: dict[str, Any], **details: Any) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers", "safetensors")}
    return {
        "verb": verb,
        "source": describe_source(source),
        "settings": settings,
        **details,
        "versions": {"surgery": surgery.__version__, "python": platform.python_version(), **libraries},
    }


def write_record(
    folder: Path, stages: list[dict[str, Any]], recipe: dict[str, Any], unwritten: list[str]
) -> None:
    """`files` is what --overwrite may delete: those in the folder, and those about to be."""
    files = sorted([*list_files(folder), *unwritten])
    write_json(
        folder / RECORD,
        {"format_version": FORMAT_VERSION, "recipe": recipe, "stages": stages, "files": files},
    )
