"""What every stage that writes a model is given. No torch."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from surgery.checkpoint.output import Output
from surgery.checkpoint.source import Source
from surgery.provenance.inputs import Inputs


@dataclass(frozen=True)
class Job:
    source: Source
    output: Output
    _: KW_ONLY
    recipe: dict[str, Any] = field(default_factory=dict)  # resolved, as surgery.json records it
    resume: bool = False  # whether it was asked to go on, which it then does on another device too
    may_discard: bool = False  # saved work that it cannot use
    inputs: Callable[[], Inputs] | None = None  # if its output may be reused
