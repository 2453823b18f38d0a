"""surgery.json: what made a checkpoint. Loading never needs it. No torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from surgery.architecture.cache_types import cache_for
from surgery.checkpoint.files import CARD, CONFIG, RECORD, Checkpoint
from surgery.checkpoint.output import list_files
from surgery.checkpoint.source import Source
from surgery.common.json_yaml import read_json, write_json
from surgery.common.versions import versions
from surgery.errors import SurgeryError
from surgery.provenance import migrations, places
from surgery.provenance.public import for_others, is_hub_id
from surgery.settings.fields import weighted_sources

FORMAT_VERSION = 1


def read_record(folder: Path) -> dict[str, Any]:
    """Empty unless `folder` is one of our outputs."""
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    if record.get("format_version", 1) > FORMAT_VERSION:
        raise SurgeryError(f"{folder} has a {RECORD} from a later version. Upgrade surgery.")
    return migrations.record(record)


def earlier_stages(source: Checkpoint) -> list[dict[str, Any]]:
    source.side_files()
    return list(read_record(source.folder).get("stages", []))


def origin(model: Checkpoint, flag: str) -> Checkpoint | None:
    """The first model in its history, if it has one. `flag` names that model if it has moved."""
    if not (stages := earlier_stages(model)):
        return None
    try:
        return places.find(**stages[0]["source"], near=model.folder.parent)
    except SurgeryError as error:
        raise SurgeryError(
            f"{model.name} was made from {stages[0]['source']['model']}, which cannot be opened. "
            f"Say where it is now with {flag}.\n{error}"
        ) from error


def recorded_context(model: Checkpoint) -> int | None:
    """The length that it was last converted for."""
    contexts = (stage["cache"]["context"] for stage in reversed(earlier_stages(model)) if "cache" in stage)
    return next(filter(None, contexts), None)


def cache_dtype(model: Checkpoint) -> str | None:
    """The rounded cache that it was made for."""
    stated = (stage["settings"].get("cache_dtype") for stage in reversed(earlier_stages(model)))
    cache = cache_for(next(filter(None, stated), None), engine(model))
    return cache.name if cache else None


def engine(model: Checkpoint) -> str | None:
    """The engine that it was made for, or exported to."""
    stated = (
        "llama.cpp" if stage.get("gguf") else stage.get("engine") or stage["settings"].get("engine")
        for stage in reversed(earlier_stages(model))
    )
    return next(filter(None, stated), None)


def layer_errors(model: Checkpoint) -> list[float]:
    """Held out, after its last fit. Empty if it has had none."""
    return [layer["error"] for layer in _last_calibration(model).get("layers", [])]


def layer_ranking(model: Source) -> list[int]:
    """From the cheapest to convert. Empty unless its last fit chose layers by measurement."""
    return [rank["layer"] for rank in _last_calibration(model).get("ranking") or []]


def planned_layers(model: Checkpoint) -> dict[int, str]:
    """Empty unless it was converted to a budget."""
    plan: dict[str, Any] = next(
        (stage["plan"] for stage in earlier_stages(model) if "plan" in stage), {"layers": []}
    )
    return {each["layer"]: each["shape"] for each in plan["layers"]}


def _last_calibration(model: Checkpoint) -> dict[str, Any]:
    return next((s["calibration"] for s in reversed(earlier_stages(model)) if "calibration" in s), {})


def write_record(
    folder: Path,
    source: Source,
    verb: str,
    stage: dict[str, Any],
    recipe: dict[str, Any],
    evaluations: list[dict[str, Any]],
) -> dict[str, Any]:
    """Adds a stage to the source's record. Its `files` are what --overwrite may delete."""
    stage = {"verb": verb, "source": places.describe(source), **stage, "versions": versions()}
    stages, earlier = [*earlier_stages(source), stage], read_record(source.folder)
    with suppress(SurgeryError):  # the record may know its origin only by a path, which will be cut
        if not stages[0]["source"]["fingerprint"] and (first := origin(source, "")):
            stages[0]["source"] = places.describe(first)
    origins = stage["source"], stage.get("teacher")
    models = [each["model"] for each in origins if each and each["revision"]]
    unwritten = [CARD] if stage.get("gguf") else [CARD, CONFIG]
    record = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe or earlier.get("recipe"),
        "stages": stages,
        "licence": source.licence(),
        "loader": source.architecture.auto_class,
        "hub_ids": sorted({*earlier.get("hub_ids", []), *models, *hub_data(stage["settings"].get("data"))}),
        "files": sorted({*list_files(folder), *unwritten}),
    }
    record |= {"evaluations": evaluations} if evaluations else {}
    write_json(folder / RECORD, record := published(record))
    return record


def published(record: dict[str, Any]) -> dict[str, Any]:
    return for_others(record, record.get("hub_ids", []))


def hub_data(data: str | list[str] | None) -> list[str]:
    return [source for source, _ in weighted_sources(data) if is_hub_id(source)]
