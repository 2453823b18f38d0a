"""Know a stage by the content of all that goes into it, and never by a path."""

import json
from pathlib import Path
from typing import Any

from surgery.checkpoint.source import Checkpoint, Source
from surgery.checkpoint.unfinished import TEXT_FORMAT, differences
from surgery.common.digests import fingerprint
from surgery.provenance.record import read_record
from surgery.settings.convert import ConvertSettings
from surgery.settings.uptrain import UptrainSettings

Inputs = dict[str, Any]
# Where a stage's inputs lie, and how it is carried out. Neither decides what it makes.
NOT_INPUTS = {"data", "teacher", "device", "dtype", "max_time"}
MODEL_KEYS = "the model's weights or config", "the model's tokenizer or chat template"


def model_inputs(model: Checkpoint) -> Inputs:
    return dict(zip(MODEL_KEYS, (model.quick_digest[:16], model.tokenizer_digest[:16]), strict=True))


def other_inputs(
    origin: Source,
    settings: ConvertSettings | UptrainSettings,
    recorded: dict[str, Any],
    teacher: Source | None = None,
) -> Inputs:
    """All but the model. `origin` has the same tokenizer. `recorded` are the settings with their defaults."""
    inputs = {key: value for key, value in recorded.items() if key not in NOT_INPUTS}
    if teacher:
        inputs["the teacher"] = fingerprint(model_inputs(teacher))[:16]
    if recorded.get("data"):
        from surgery.data.format1 import open_corpora

        corpora = open_corpora(origin, settings, TEXT_FORMAT)[1]
        inputs["the text"] = fingerprint([(each.content_digest(), each.weight) for each in corpora])[:16]
    return dict(json.loads(json.dumps(inputs)))  # as a record will give them back


def recorded_inputs(folder: Path, count: int) -> list[Inputs] | None:
    """Of an output's last `count` stages. None if it does not have them."""
    stages = read_record(folder).get("stages", [])[-count:]
    return (
        [stage["inputs"] for stage in stages]
        if len(stages) == count and all("inputs" in s for s in stages)
        else None
    )


def chain_differences(saved: list[Inputs], wanted: list[Inputs]) -> str:
    """Of consecutive stages. Each but the first reads the one before, so its model follows from theirs."""
    for place, (was, now) in enumerate(zip(saved, wanted, strict=True)):
        if changes := differences(was, {key: was[key] for key in MODEL_KEYS if place} | now):
            return changes
    return ""
