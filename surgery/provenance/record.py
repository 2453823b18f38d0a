"""surgery.json: what made a checkpoint. Loading never needs it. No torch."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import CARD, CONFIG, RECORD, Checkpoint
from surgery.checkpoint.output import list_files
from surgery.checkpoint.source import Source
from surgery.common.disk import replacing
from surgery.common.json_yaml import read_json, write_json
from surgery.common.versions import versions
from surgery.errors import SurgeryError
from surgery.provenance import migrations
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
        return Checkpoint.locate(**stages[0]["source"])
    except SurgeryError as error:
        raise SurgeryError(
            f"{model.name} was made from {stages[0]['source']['model']}, which cannot be opened. "
            f"Say where it is now with {flag}.\n{error}"
        ) from error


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


def describe_source(source: Checkpoint) -> dict[str, str | None]:
    return {"model": source.name if source.revision else str(source.folder), "revision": source.revision}


def write_record(
    folder: Path, source: Source, verb: str, stage: dict[str, Any], recipe: dict[str, Any]
) -> dict[str, Any]:
    """Adds a stage to the source's record. Its `files` are what --overwrite may delete."""
    stage = {"verb": verb, "source": describe_source(source), **stage, "versions": versions()}
    stages, earlier = [*earlier_stages(source), stage], read_record(source.folder)
    origins = stage["source"], stage.get("teacher")
    models = [origin["model"] for origin in origins if origin and origin["revision"]]
    unwritten = [CARD] if stage.get("gguf") else [CARD, CONFIG]
    record = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe or earlier.get("recipe"),
        "stages": stages,
        "licence": source.licence(),
        "loader": source.architecture.auto_class,
        "hub_ids": sorted({*earlier.get("hub_ids", []), *models, *_hub_data(stage["settings"].get("data"))}),
        "files": sorted({*list_files(folder), *unwritten}),
    }
    write_json(folder / RECORD, record)
    return record


def measured_on(record: dict[str, Any], digest: str) -> dict[str, Any]:
    """Without the evaluations of any other weights."""
    return record | {
        "evaluations": [e for e in record.get("evaluations", []) if e["weights_sha256"] == digest]
    }


def add_evaluation(
    source: Checkpoint, baseline: Checkpoint | None, result: dict[str, Any]
) -> dict[str, Any] | None:
    """To a local output of ours. It replaces an earlier one on the same text, context and baseline."""
    if source.revision or not (record := read_record(source.folder)) or (source.folder / RECORD).is_symlink():
        return None
    conditions = {
        key: result[key] for key in ("data", "seq_len", "windows", "dtype", "context", "cache_bits")
    }
    conditions["baseline"] = baseline and describe_source(baseline)["model"]
    kept = "verdict", "task_limit", "kl", "kl_by_kind", "worst_kl", "cache_share", "rivals"
    figures = {key: result[key] for key in kept}
    figures |= {
        "measured": _measured(result["model"]),
        "baseline_measured": result["baseline"] and _measured(result["baseline"]),
    }
    earlier = measured_on(record, source.sha256)["evaluations"]
    others = [each for each in earlier if not conditions.items() <= each.items()]
    record["evaluations"] = [*others, conditions | figures | {"weights_sha256": source.sha256}]
    models = [baseline.name] if baseline and baseline.revision else []
    record["hub_ids"] = sorted({*record.get("hub_ids", []), *models, *_hub_data(conditions["data"])})
    with replacing(source.folder / RECORD) as draft:
        write_json(draft, record)
    return record


def _measured(model: dict[str, Any]) -> dict[str, Any]:
    """Without its name or any prompt, which may be private."""
    figures = {key: model[key] for key in ("perplexity", "recall", "tasks", "cache_bytes")}
    for key in ("chat", "long_replies"):
        figures[key] = model[key] and {
            outcome: model[key][outcome] for outcome in ("turns", "ended", "looped")
        }
    return figures


def _hub_data(data: str | list[str] | None) -> Iterator[str]:
    """Text that was read, and is no file here, came from the Hub."""
    for source, _ in weighted_sources(data):
        if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:\S*)?", source) and not Path(source).exists():
            yield source
