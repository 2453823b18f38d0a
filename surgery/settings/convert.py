"""The settings of `convert`. No torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from surgery.architecture.cache_types import CacheType, cache_for
from surgery.settings.base import Flag, Settings
from surgery.settings.choices import CacheDtype, Dtype, EngineName, Method, Mixer, Sink
from surgery.settings.fields import (
    DTYPE_FLAG,
    Amount,
    Budget,
    Context,
    Count,
    Data,
    Device,
    Length,
    Listed,
    Seconds,
    Seed,
    Share,
    TextField,
    Tokens,
    data_flag,
    seq_len_flag,
)
from surgery.settings.layer_specs import GROWING, UNCHANGED, parse_layers, parse_plan, parse_ratios, plan_text
from surgery.settings.measuring import EvalSettings

# Only a conversion that reads text uses these.
_TEXT_KEYS = "data", "default_text", "text_field", "tokens", "seq_len"
CALIBRATION_KEYS = {*_TEXT_KEYS, "max_time", "tune", "device", "dtype"}
PLAN_KEYS = "max_cache", "max_kl", "layers"
# Giving one makes it read text.
CALIBRATED_SHAPE_KEYS = ("linear_layers", "latent_dim", "window_layers", "sink", *PLAN_KEYS)
WIDENING_KEYS = "value_heads", "value_ratio"
SUMMARISED_SINKS = "fitted", "first", "constant"
FIRST_TOKENS = 4  # as in StreamingLLM
SINK_WORDS = {
    "fitted": "a fitted summary of the rest",
    "first": f"the first {FIRST_TOKENS} tokens",
    "constant": "a constant first token",
    "logit": "a sink logit for each head",
    "none": "no sink",
}
DEFAULT_WINDOW, DEFAULT_TEXT_SHARE = 256, 0.25
HEAD_SIZE = "the source's head size"
# A recipe may give it as a mapping from layers to their entry.
Layers = Annotated[
    str, BeforeValidator(lambda given: plan_text(given) if isinstance(given, Mapping) else given)
]


class ConvertSettings(Settings):
    alternatives: ClassVar = [{"groups", "keep"}, set(WIDENING_KEYS), set(PLAN_KEYS)]

    max_cache: Annotated[
        Budget | None,
        Flag("Choose which heads get a window, for this cache: 25%, or 64M a sequence.", "SIZE"),
    ] = None
    max_kl: Annotated[
        Amount | None, Field(gt=0), Flag("Or plan the smallest cache within this KL.", "KL")
    ] = None
    layers: Annotated[Layers | None, Flag("Or give the plan, as '0-3: window 256; 4: heads 1'.", "PLAN")] = (
        None
    )
    cache_dtype: Annotated[
        CacheDtype | None, Flag("Plan and tune for a cache that the engine rounds to this.")
    ] = None
    groups: Annotated[int | None, Field(strict=True), Flag("K/V heads to keep; 1 is MQA.", "G")] = None
    keep: Annotated[
        float | None, Field(gt=0, lt=1), Flag("Or keep at most this share of them, as 0.25.", "SHARE")
    ] = None
    method: Annotated[
        Method | None,
        Flag(
            "How to share heads. Only fit gives a usable model without training.",
            default="mean, or fit beside linear layers",
        ),
    ] = None
    linear_layers: Annotated[
        Listed | None,
        Flag("Layers to swap to linear attention: a share, as 50%, or indices, as 1,3,5-9.", "SPEC"),
    ] = None
    mixer: Annotated[Mixer | None, Flag("The kind of linear attention.", default="gated-delta")] = None
    query_heads: Annotated[Count | None, Flag("Of a linear layer.", "Q", "its key heads")] = None
    key_heads: Annotated[Count | None, Flag("Of a linear layer.", "H", "the source's query heads")] = None
    key_dim: Annotated[Count | None, Flag("The size of its key heads.", "D", HEAD_SIZE)] = None
    value_dim: Annotated[Count | None, Flag("The size of its value heads.", "D", HEAD_SIZE)] = None
    value_heads: Annotated[Count | None, Flag("Given alone, it widens linear layers.", "N", "2 x H")] = None
    value_ratio: Annotated[
        Listed | None, Flag("Or N to H: 2:1, 1:2, one for each layer, or grow.", "RATIO")
    ] = None
    latent_dim: Annotated[Count | None, Flag("Convert to MLA, caching a latent of this width.", "R")] = None
    rope_dim: Annotated[
        int | None, Field(ge=0, strict=True), Flag("The width of MLA's rotary key.", "r", "up to 64")
    ] = None
    latent_norm: Annotated[bool | None, Flag("Put DeepSeek's RMSNorm on the latent.")] = None
    window_layers: Annotated[
        Listed | None, Flag("Layers to give a sliding window: a share or indices.", "SPEC")
    ] = None
    window: Annotated[Tokens | None, Flag("The tokens that they keep.", "W", str(DEFAULT_WINDOW))] = None
    sink: Annotated[
        Sink | None, Flag("What stands in for earlier tokens.", default="first, or what --for's engine holds")
    ] = None
    context: Context = None
    engine: Annotated[
        EngineName | None, Flag("Permit only shapes that this engine loads.", default="vllm for a budget")
    ] = None
    tensor_parallel: Annotated[Count | None, Flag("The GPUs that will share a budget's heads.", "N", "1")] = (
        None
    )
    seed: Seed = 0
    data: Annotated[Data | None, data_flag("fit on", "the model's own text, with built-in documents")] = None
    default_text: Annotated[
        Share | None, Field(lt=1), Flag("Its share beside --data.", "SHARE", f"{DEFAULT_TEXT_SHARE:.0%}")
    ] = None
    text_field: TextField = "text"
    max_time: Annotated[Seconds | None, Flag("Choose --tokens to take about this long, as 45m.", "TIME")] = (
        None
    )
    tokens: Annotated[Tokens | None, Flag("Tokens to fit on, as 32768 or 32k.", "N", "64k")] = None
    seq_len: Annotated[Length | None, seq_len_flag("up to 1024, or 2048 of --data")] = None
    tune: Annotated[bool, Flag("End a fit with a short distillation.")] = True
    device: Device = "auto"
    dtype: Annotated[Dtype, DTYPE_FLAG] = "auto"

    @property
    def default_method(self) -> Method | None:
        if any(getattr(self, key) is not None for key in CALIBRATED_SHAPE_KEYS):
            return "fit"
        return None if any(getattr(self, key) for key in WIDENING_KEYS) else "mean"

    @property
    def calibrates(self) -> bool:
        return "fit" in (self.method, self.default_method)

    @property
    def changes_weights(self) -> bool:
        """Windows with a summary leave the source's weights as they are."""
        only_windows = self.shape_settings().keys() <= {"window_layers", "window", "sink", "method"}
        return not (self.only_summarises or (only_windows and self.sink in SUMMARISED_SINKS))

    @property
    def only_summarises(self) -> bool:
        """Whether all that it makes is fitted summaries, which the search itself fits."""
        if self.has_budget:
            return self.engine != "llama.cpp"
        if entries := set(parse_plan(self.layers or "").values()) - {UNCHANGED}:
            return all(re.fullmatch(r"window \d+ (fitted|(fitted )?global .*)", entry) for entry in entries)
        given = self.shape_settings().keys() - {"window", "method", "cache_dtype"}
        return given == {"window_layers", "sink"} and self.sink == "fitted"

    @property
    def has_budget(self) -> bool:
        return self.max_cache is not None or self.max_kl is not None

    @property
    def may_add_windows(self) -> bool:
        return bool(self.window_layers or self.sink or self.layers or self.has_budget)

    @property
    def cache(self) -> CacheType | None:
        return cache_for(self.cache_dtype, self.engine or ("vllm" if self.has_budget else None))

    @property
    def widens(self) -> bool:
        return self.default_method is None

    @classmethod
    def shape_keys(cls) -> set[str]:
        """The settings that say what the layers become."""
        return cls.model_fields.keys() - {"engine", "tensor_parallel", "seed", "context", *CALIBRATION_KEYS}

    def shape_settings(self) -> dict[str, Any]:
        return self.model_dump(include=self.shape_keys(), exclude_none=True)

    def closing_eval(self) -> EvalSettings:
        """Of a conversion to a budget."""
        shared = self.model_dump(include={"max_kl", "context", "device", "dtype"})
        return EvalSettings.build(shared | {"quick": True})

    def recorded(self) -> dict[str, Any]:
        """The settings that decide the result."""
        unused = {"keep"} if self.calibrates else {"keep", *CALIBRATION_KEYS}
        return self.model_dump(exclude=unused, exclude_none=True)

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.groups is not None and self.keep is not None:
            raise ValueError("give groups or keep, not both.")
        if self.value_heads and self.value_ratio:
            raise ValueError("give value_heads or value_ratio, not both.")
        if sum(getattr(self, key) is not None for key in PLAN_KEYS) > 1:
            raise ValueError("give only one of max_cache, max_kl and layers.")
        return self

    @field_validator("layers")
    @classmethod
    def _is_a_plan(cls, given: str | None) -> str | None:
        if given is not None and not parse_plan(given):
            raise ValueError("it names no layers. Write it as '0-3,7: window 256; 4: heads 1'.")
        return given

    @field_validator("linear_layers", "window_layers")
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


# Of the usual window. The search measures none larger, and would overrate it: no window finds a far fact.
WINDOW_FACTORS = 0.5, 1, 2


def usual_window(context: int) -> int:
    """The size that a budget's search starts from."""
    return max(1, min(context // 8, max(DEFAULT_WINDOW, context // 32)))
