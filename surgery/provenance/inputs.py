"""Know work by the content of all that goes into it, and never by a path. No torch."""

import json
from typing import Any

from surgery.checkpoint.files import Checkpoint
from surgery.common.digests import fingerprint

Inputs = dict[str, Any]
# Where a stage's inputs lie, and how it is carried out. Neither decides what it makes.
NOT_INPUTS = {"data", "teacher", "device", "dtype", "max_time"}
WEIGHTS_KEY, TOKENIZER_KEY = "the model's weights or config", "the model's tokenizer or chat template"
TEACHER_KEY, TEXT_KEY = "the teacher", "the text"


def inputs_of(
    model: Checkpoint | None,
    settings: dict[str, Any],
    teacher: Checkpoint | None = None,
    text: str | None = None,
) -> Inputs:
    """`model` is None if an earlier stage will make it. `text` is a hash of what is read of --data."""
    inputs = {key: value for key, value in settings.items() if key not in NOT_INPUTS}
    if model:
        inputs |= {WEIGHTS_KEY: model.digest[:16], TOKENIZER_KEY: model.tokenizer_digest[:16]}
    if teacher:
        inputs[TEACHER_KEY] = fingerprint(inputs_of(teacher, {}))[:16]
    if text:
        inputs[TEXT_KEY] = text
    return dict(json.loads(json.dumps(inputs)))  # as a file will give them back


def differences(saved: Inputs, current: Inputs) -> str:
    """Empty if saved work belongs to the current run. This is the one rule for reuse."""
    if WEIGHTS_KEY not in current:  # its model follows from the inputs of the stage before
        saved = {key: value for key, value in saved.items() if key not in (WEIGHTS_KEY, TOKENIZER_KEY)}
    changed = (key for key in saved | current if saved.get(key) != current.get(key))
    return "; ".join(f"{key} (was {saved.get(key)}, is {current.get(key)})" for key in changed)
