"""The shape of a layer whose heads see a sliding window and a sink, but for any global ones. No torch."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from .family import Family
from .layer_shape import Gain, HeadGroup, ModelSizes, TensorSpec
from .softmax_shape import SoftmaxShape

FITTED, FITTED_FORMAT = "fitted", 5
SINKS = FITTED, "first", "constant", "logit", "none"
SUMMARY_TENSORS = "summary_logits", "summary_slopes", "summary_values", "first_keys", "first_values"


@dataclass(frozen=True)
class WindowShape(SoftmaxShape):
    """A query sees the last `window` tokens, itself included. A `summary` stands in for the rest.

    With the sink "first" it also sees a sequence's `first_tokens`, and with "constant" a fitted first token.
    With "logit", a learnt logit for each head joins the softmax's denominator, and every projection has a
    bias. With "fitted", the summary follows the query, and `global_heads` see all that the source's do.
    """

    kind, first_format, own_masks, is_ordinary = "window", 4, True, False

    window: int = 256
    sink: str = "none"
    first_tokens: int = 0
    summary: bool = False
    global_heads: tuple[int, ...] = ()  # K/V heads, in order
    own_window: int | None = None  # the source's, which they keep

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes, heads = (
            (self.window, self.first_tokens + 1),
            range(self.kv_heads if self.sink == FITTED else 0),
        )
        in_order = list(self.global_heads) == [head for head in heads if head in self.global_heads]
        if any(type(size) is not int or size < 1 for size in sizes) or self.sink not in SINKS:
            raise ValueError(f"There is no such windowed layer: {self}")
        if not in_order or len(self.global_heads) == self.kv_heads:
            raise ValueError(f"A windowed layer cannot have these global heads: {self}")

    @property
    def groups(self) -> tuple[HeadGroup, ...]:
        """The windowed heads come first."""
        near = HeadGroup(tuple(h for h in range(self.kv_heads) if h not in self.global_heads), self.window)
        return (near, HeadGroup(self.global_heads, self.own_window)) if self.global_heads else (near,)

    def with_window(self, window: int | None) -> Self:
        """The family's own keys describe only its global heads."""
        return replace(self, own_window=window if self.global_heads else None)

    def state_bytes(self, itemsize: int) -> int:
        return self.first_tokens * self.cached_numbers * itemsize

    def biases(self, model: ModelSizes) -> str:
        return "qkvo" if self.sink == "logit" else model.biases

    def has_sinks(self, model: ModelSizes) -> bool:
        return self.sink == "logit" or model.family.sinks

    def summary_tensors(self) -> dict[str, TensorSpec]:
        """In the order of the summary's fields. Each has a row for each windowed query head."""
        heads = (len(self.readers(self.groups[0].heads)),)
        by_head, maps = (*heads, self.head_dim), (*heads, self.head_dim, self.head_dim)
        scalar, key, value = (
            TensorSpec(heads, "k", logarithmic=True),
            TensorSpec(by_head, "k"),
            TensorSpec(by_head, "v"),
        )
        logits = replace(scalar, gain=Gain("offset", heads))
        if self.sink == FITTED:
            return {
                "summary_centres": TensorSpec(by_head, None),
                "summary_levels": TensorSpec(heads, None),
                "first_keys": key,
                "first_values": value,
                "summary_logits": logits,
                "summary_slopes": scalar,
                "summary_gains": scalar,
                "summary_keys": key,
                "summary_values": value,
                "summary_query_maps": TensorSpec(maps, "v"),
                "summary_output_maps": TensorSpec(maps, "v"),
            }
        specs = [logits, scalar, value, key, value] if self.sink == "constant" else [logits, scalar, value]
        return dict(zip(SUMMARY_TENSORS, specs, strict=False)) if self.summary else {}

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        return super().tensors(model) | self.summary_tensors()

    def format_in(self, model: ModelSizes) -> int:
        return FITTED_FORMAT if self.sink == FITTED else self.first_format

    def entry(self, model: ModelSizes) -> dict[str, Any]:
        fields = {
            key: value for key, value in asdict(self).items() if key not in ("global_heads", "own_window")
        }
        if self.global_heads:
            fields |= {"global_heads": list(self.global_heads), "own_window": self.own_window}
        return {"kind": self.kind} | fields

    @classmethod
    def from_entry(cls, fields: dict[str, Any]) -> Self:
        return cls(global_heads=tuple(fields.pop("global_heads", ())), **fields)

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        from .window_attention import with_window

        return with_window(super().build(stock, index, config, family), self)
