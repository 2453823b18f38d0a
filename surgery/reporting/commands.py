"""The commands that would run a record's stages again. No torch."""

import shlex
from collections.abc import Iterator
from typing import Any

from surgery.settings.base import Settings, flag_name
from surgery.settings.recipe import VERB_SETTINGS


def commands(stages: list[dict[str, Any]]) -> Iterator[str]:
    model = stages[0]["source"]["model"]
    for number, stage in enumerate(stages, start=1):
        output = "model" if number == len(stages) else f"stage-{number}"
        yield command(stage["verb"], model, stage["settings"], output)
        model = output


def command(verb: str, model: str, settings: dict[str, Any], output: str) -> str:
    return shlex.join(["surgery", verb, model, *_flags(settings, VERB_SETTINGS[verb]), "-o", output])


def _flags(settings: dict[str, Any], kind: type[Settings]) -> Iterator[str]:
    for key, field in kind.model_fields.items():
        value, flag = settings.get(key), flag_name(key).removeprefix("--")
        if value is None or key == "device" or value == field.get_default(call_default_factory=True):
            continue
        if isinstance(value, bool):
            if value or field.default:
                yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (word for each in value for word in (f"--{flag}", each))
        elif isinstance(value, dict):
            yield from (f"--{flag}", ",".join(f"{part}={number}" for part, number in value.items()))
        else:
            yield from (f"--{flag}", str(value))
