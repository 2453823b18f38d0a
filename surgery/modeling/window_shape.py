"""The shape of a sliding-window layer with an attention sink. No torch."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from .family import Family
from .layer_shape import Gain, ModelSizes, TensorSpec
from .softmax_shape import SoftmaxShape

SINKS = "first", "constant", "logit", "none"
SUMMARY_TENSORS = "summary_logits", "summary_slopes", "summary_values", "first_keys", "first_values"
# Of a head with the sink "constant": vLLM's kernel is told of the summary in spare dimensions.
VLLM_WIDENING = 2


@dataclass(frozen=True)
class WindowShape(SoftmaxShape):
    """A query sees the last `window` tokens, itself included.

    With the sink "first" it also sees a sequence's `first_tokens`, and with "constant" a fitted first token.
    With "logit", a learnt logit for each head joins the softmax's denominator, and every projection has a
    bias. A `summary` stands in for all that it does not see.
    """

    kind, first_format, own_masks, is_ordinary = "window", 4, True, False

    window: int = 256
    sink: str = "none"
    first_tokens: int = 0
    summary: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.window, self.first_tokens + 1
        if any(type(size) is not int or size < 1 for size in sizes) or self.sink not in SINKS:
            raise ValueError(f"There is no such windowed layer: {self}")

    def with_window(self, window: int | None) -> Self:
        """The family's own keys do not describe this window."""
        return self

    def state_bytes(self, itemsize: int) -> int:
        return self.first_tokens * self.cached_numbers * itemsize

    def biases(self, model: ModelSizes) -> str:
        return "qkvo" if self.sink == "logit" else model.biases

    def has_sinks(self, model: ModelSizes) -> bool:
        return self.sink == "logit" or model.family.sinks

    def summary_tensors(self) -> dict[str, TensorSpec]:
        heads, by_head = (self.query_heads,), (self.query_heads, self.head_dim)
        specs = [
            TensorSpec(heads, "k", Gain("offset", heads), logarithmic=True),
            TensorSpec(heads, "k", logarithmic=True),
            TensorSpec(by_head, "v"),
        ]
        if self.sink == "constant":
            specs += [TensorSpec(by_head, "k"), TensorSpec(by_head, "v")]
        return dict(zip(SUMMARY_TENSORS, specs, strict=False)) if self.summary else {}

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        return super().tensors(model) | self.summary_tensors()

    def entry(self, model: ModelSizes) -> dict[str, Any]:
        return {"kind": self.kind} | asdict(self)

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        from .window_attention import with_window

        return with_window(super().build(stock, index, config, family), self)
