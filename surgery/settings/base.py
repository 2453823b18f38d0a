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

from surgery.common.units import parse_count, parse_duration, parse_share
from surgery.errors import SurgeryError
from surgery.settings.choices import (
    Dtype,
    Engine,
    Method,
    Mixer,
    Objective,
    Part,
    StoredDtype,
    Tracker,
    Trained,
    TrainingDtype,
)
from surgery.settings.layer_specs import GROWING, parse_layers, parse_ratios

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
# Entries between commas, which a recipe or a program may also give as a list or a lone number.
Listed = Annotated[
    str,
    BeforeValidator(
        lambda given: ",".join(map(str, given)) if isinstance(given, list | tuple | range) else str(given)
    ),
]
# The settings of `convert` that only a method which reads text has a use for.
CALIBRATION_KEYS = {"data", "text_field", "tokens", "seq_len", "tune", "device", "dtype"}
# Those that describe linear layers. The last two also widen a model that has some.
LINEAR_KEYS = (
    "linear_layers",
    "mixer",
    "query_heads",
    "key_heads",
    "key_dim",
    "value_dim",
    "value_heads",
    "value_ratio",
)
LATENT_KEYS = "latent_dim", "rope_dim", "latent_norm"
PAIRS_NEEDED = (
    "An encoder-decoder needs --data with rows that have a `source` and a `target`, "
    "or the fields that --text-field and --target-field name."
)


def _split_commas(given: Any) -> Any:
    if isinstance(given, str):
        return [entry.strip() for entry in given.split(",")]
    return [given] if isinstance(given, int) else given


Counts = Annotated[list[Tokens], BeforeValidator(_split_commas)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Keys that say one thing in different ways, so overriding one clears the others.
    alternatives: ClassVar[list[set[str]]] = []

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
        cleared = dict.fromkeys(key for keys in self.alternatives if keys & changes.keys() for key in keys)
        return self.build(dict(self) | cleared | changes)


class InspectSettings(Settings):
    context: Count | None = None
    batch_size: Count = 1
    tensor_parallel: Count = 1
    dtype: StoredDtype | None = None


class ConvertSettings(Settings):
    alternatives: ClassVar = [{"groups", "keep"}, {"value_heads", "value_ratio"}]

    groups: int | None = Field(None, strict=True)
    keep: float | None = Field(None, gt=0, lt=1)
    method: Method | None = None  # "fit" for linear or latent layers, and otherwise "mean"
    linear_layers: Listed | None = None
    mixer: Mixer | None = None
    query_heads: Count | None = None
    key_heads: Count | None = None
    key_dim: Count | None = None
    value_dim: Count | None = None
    value_heads: Count | None = None
    value_ratio: Listed | None = None
    latent_dim: Count | None = None
    rope_dim: int | None = Field(None, ge=0, strict=True)
    latent_norm: bool | None = None
    engine: Engine | None = None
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
        return self.method == "fit" or self.linear_layers is not None or self.latent_dim is not None

    @property
    def widens(self) -> bool:
        return self.linear_layers is None and bool(self.value_heads or self.value_ratio)

    def recorded(self) -> dict[str, Any]:
        """The settings that decide the result."""
        unused = {"keep"} if self.calibrates else {"keep", *CALIBRATION_KEYS}
        return self.model_dump(exclude_none=True, exclude=unused)

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.groups is not None and self.keep is not None:
            raise ValueError("give groups or keep, not both.")
        if self.value_heads and self.value_ratio:
            raise ValueError("give value_heads or value_ratio, not both.")
        return self

    @field_validator("linear_layers")
    @classmethod
    def _names_layers(cls, given: str | None) -> str | None:
        if given is not None:
            parse_layers(given)
        return given

    @field_validator("value_ratio")
    @classmethod
    def _is_a_ratio(cls, given: str | None) -> str | None:
        if given is not None and given != GROWING:
            parse_ratios(given)
        return given


class UptrainSettings(Settings):
    objective: Objective = "distill"
    teacher: str | None = None
    data: str | None = None
    text_field: str = "text"
    target_field: str | None = None
    assistant_only: bool = False
    tokens: int | str | None = None  # a count, or a percentage of `pretraining_tokens`
    pretraining_tokens: Tokens | None = None
    seq_len: Length | None = None
    batch_size: Count | None = None
    train: Trained = "attention"
    lora_rank: Count = 32
    lr: ByPart = Field(default_factory=dict)
    clip: ByPart = Field(default_factory=dict)
    scale_value_lr: bool = False
    value_dropout: float = Field(0.0, ge=0, lt=1)
    orthogonality: Amount = 0.0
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
    target_field: str | None = None
    seq_len: Length | None = None
    windows: Count | None = None
    batch_size: Count = 1
    speed: bool = True
    recall: bool = True
    recall_lengths: Counts | None = None
    contexts: Counts | None = None
    batch_sizes: Counts | None = None
    largest_batch: bool = False
    chat: bool = True
    tasks: Annotated[list[str], BeforeValidator(_split_commas)] | None = None
    task_limit: Count | None = None
    fp8_cache: bool = False
    prompt: str | None = None
    record: bool = True
    device: str = "auto"
    dtype: Dtype = "auto"

    @model_validator(mode="after")
    def _nothing_unused(self) -> Self:
        if (self.contexts or self.batch_sizes or self.largest_batch) and (self.fp8_cache or not self.speed):
            raise ValueError(
                "--no-speed and --fp8-cache time nothing, "
                "so leave out --contexts, --batch-sizes and --largest-batch."
            )
        if 1 in (self.contexts or []):
            raise ValueError("a context of 1 leaves nothing to decode. Give --contexts of 2 or more.")
        if self.task_limit and not self.tasks:
            raise ValueError("--task-limit needs --tasks.")
        return self


class SweepSettings(Settings):
    max_kl: Amount | None = None
    max_cache: Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_share)] | None = None
    context: Count | None = None
    fp8: bool = True
    keep_models: str | None = None


class ExportSettings(Settings):
    gguf: bool = False
    quant: str | None = Field(None, pattern=r"^\w+$")
    llama_cpp: str | None = None
    device: str = "auto"

    @model_validator(mode="after")
    def _only_with_gguf(self) -> Self:
        if not self.gguf and (self.quant or self.llama_cpp):
            raise ValueError("--quant and --llama-cpp describe a GGUF file. Give --gguf too.")
        return self


class PushSettings(Settings):
    repo_id: str | None = None
    private: bool = False
    revision: str = Field("main", min_length=1)
