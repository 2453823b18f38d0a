"""What every stage that writes a model is given. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from surgery.checkpoint.output import Output
from surgery.checkpoint.source import Source
from surgery.provenance.inputs import Inputs


@dataclass(frozen=True)
class Job:
    source: Source
    output: Output
    recipe: dict[str, Any]  # resolved, as surgery.json records it
    resume: bool
    inputs: Callable[[], Inputs] | None = field(default=None, kw_only=True)  # if its output may be reused
