"""The settings of each stage. Flags, keyword arguments and YAML files all build these. No torch."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from surgery.choices import Dtype, Method, Objective, Part, StoredDtype, Tracker, Trained, TrainingDtype
from surgery.errors import SurgeryError
from surgery.units import parse_count, parse_duration

Count = Annotated[int, Field(gt=0, strict=True)]
Length = Annotated[int, Field(gt=1, strict=True)]
Tokens = Annotated[
    Count, BeforeValidator(lambda given: parse_count(given) if isinstance(given, str) else given)
]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(lambda given: parse_duration(given) if isinstance(given, str) else given),
]
# One number for every part, or a mapping in which "default" covers the parts that it leaves out.
ByPart = Annotated[
    dict[Literal[Part, "default"], Amount],
    BeforeValidator(lambda given: given if isinstance(given, Mapping) else {"default": given}),
]
# The settings of `convert` that only a method which reads text has a use for.
CALIBRATION_KEYS = {"data", "text_field", "tokens", "seq_len", "tune", "device", "dtype"}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Keys that say one thing in different ways, so overriding one clears the others.
    alternatives: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key {key!r}. {hint}")
        return {key: str(value) if isinstance(value, Path) else value for key, value in given.items()}

    @classmethod
    def build(cls, given: dict[str, Any], where: str = "Invalid settings") -> Self:
        """Validate `given`, in which None means the default."""
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            faults = [
                ": ".join(
                    filter(None, (".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")))
                )
                for e in error.errors()
            ]
            raise SurgeryError(f"{where}: " + "\n  ".join(faults[:5])) from error

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Build from those of a verb's arguments that are settings of this kind."""
        return cls.build({key: arguments[key] for key in cls.model_fields})

    def override(self, **changes: Any) -> Self:
        """Apply those of `changes` that are settings of this kind, and not None."""
        changes = {key: changes[key] for key in type(self).model_fields if changes.get(key) is not None}
        cleared = dict.fromkeys(self.alternatives) if self.alternatives & changes.keys() else {}
        return self.build(dict(self) | cleared | changes)


class InspectSettings(Settings):
    context: Count | None = None
    batch_size: Count = 1
    tensor_parallel: Count = 1
    dtype: StoredDtype | None = None


class ConvertSettings(Settings):
    alternatives = frozenset({"groups", "keep"})

    groups: int | None = Field(None, strict=True)
    keep: float | None = Field(None, gt=0, lt=1)
    method: Method = "mean"
    seed: int = Field(0, ge=0, lt=2**32)
    data: str | None = None
    text_field: str = "text"
    tokens: Tokens | None = None
    seq_len: Length | None = None
    tune: bool = True
    device: str = "auto"
    dtype: Dtype = "auto"

    @property
    def calibrates(self) -> bool:
        return self.method == "fit"

    def recorded(self) -> dict[str, Any]:
        """The settings that decide the result."""
        unused = {"keep"} if self.calibrates else {"keep", *CALIBRATION_KEYS}
        return self.model_dump(exclude_none=True, exclude=unused)

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.groups is not None and self.keep is not None:
            raise ValueError("give groups or keep, not both.")
        return self


class UptrainSettings(Settings):
    objective: Objective = "distill"
    teacher: str | None = None
    data: str | None = None
    text_field: str = "text"
    assistant_only: bool = False
    tokens: int | str | None = None  # a count, or a percentage of `pretraining_tokens`
    pretraining_tokens: Tokens | None = None
    seq_len: Length | None = None
    batch_size: Count | None = None
    train: Trained = "attention"
    lora_rank: Count = 32
    lr: ByPart = Field(default_factory=dict)
    clip: ByPart = Field(default_factory=dict)
    seed: int = Field(0, ge=0, lt=2**32, strict=True)
    micro_batch_size: Count | None = None
    gradient_checkpointing: bool = False
    max_time: Seconds | None = None
    save_every: Count | None = None
    eval_every: Count | None = None
    tracker: Tracker | None = None
    device: str = "auto"
    dtype: TrainingDtype = "auto"

    @field_validator("tokens", mode="before")
    @classmethod
    def _count_or_percentage(cls, given: Any) -> Any:
        if isinstance(given, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?%", given) and float(given[:-1]):
            return given
        count = parse_count(str(given))
        if not count:
            raise ValueError("it must be more than 0.")
        return count


class EvalSettings(Settings):
    baseline: str | None = None
    data: str | None = None
    text_field: str = "text"
    seq_len: Length | None = None
    windows: Count | None = None
    batch_size: Count = 1
    speed: bool = True
    prompt: str | None = None
    device: str = "auto"
    dtype: Dtype = "auto"
