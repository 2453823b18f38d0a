"""The shape of an ordinary attention layer: MHA, GQA or MQA. No torch."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from .family import Family
from .layer_shape import Gain, HeadGroup, LayerShape, ModelSizes, Part, TensorSpec

STOCK_ENTRY = {"kind": "stock"}  # in config.json, a layer that the family's own keys describe
SINK_LOGITS = "sinks"
UNEVEN_FORMAT = 4  # the first in which a layer may have fewer K/V heads than those keys state


@dataclass(frozen=True)
class SoftmaxShape(LayerShape):
    kind, first_format, is_ordinary = "grouped", 1, True

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    def __post_init__(self) -> None:
        sizes = self.query_heads, self.kv_heads, self.head_dim
        if any(type(size) is not int or size < 1 for size in sizes) or self.query_heads % self.kv_heads:
            raise ValueError(f"There is no such attention layer: {self}")

    @property
    def label(self) -> str:
        return "MHA" if self.kv_heads == self.query_heads else "MQA" if self.kv_heads == 1 else "GQA"

    @property
    def cached_heads(self) -> int:
        return self.kv_heads

    @property
    def cached_numbers(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def groups(self) -> tuple[HeadGroup, ...]:
        return (HeadGroup(tuple(range(self.kv_heads)), self.window),)

    @property
    def cached_parts(self) -> list[tuple[int, int | None]]:
        return [(2 * len(group.heads) * self.head_dim, group.window) for group in self.groups]

    def readers(self, heads: Iterable[int]) -> list[int]:
        """The query heads that read those K/V heads."""
        each = self.query_heads // self.kv_heads
        return [head * each + place for head in heads for place in range(each)]

    @property
    def head_counts(self) -> list[int]:
        """Of Q, K and V."""
        return [self.query_heads, self.kv_heads, self.kv_heads]

    def stated_heads(self, model: ModelSizes) -> int | None:
        return self.kv_heads if model.family.native_groups else None

    def format_in(self, model: ModelSizes) -> int:
        uneven = self.stated_heads(model) not in (None, model.stock_shape.cached_heads)
        return UNEVEN_FORMAT if uneven else self.first_format

    def has_sinks(self, model: ModelSizes) -> bool:
        return model.family.sinks

    def biases(self, model: ModelSizes) -> str:
        return model.biases

    def output_module(self, model: ModelSizes) -> str:
        return model.packing.output

    def products(self, tokens: int) -> int:
        return self.cache_bytes(tokens, 1) * self.query_heads // self.kv_heads

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        packing, by_head = model.packing, (self.query_heads, self.head_dim)
        widths = [heads * self.head_dim for heads in self.head_counts]
        specs: dict[str, TensorSpec] = {}

        def add(module: str, part: Part, outputs: int, inputs: int, gain: Gain | None) -> None:
            size = (inputs, outputs) if packing.transposed else (outputs, inputs)
            specs[f"{module}.weight"] = TensorSpec(size, part, gain)
            if part in self.biases(model):
                specs[f"{module}.bias"] = TensorSpec((outputs,), part, gain if part == "q" else None)

        # A fused tensor counts as Q. A norm on Q would undo a gain before it, so there the norm takes it.
        fused, query_gain = len(packing.qkv) == 1, None if model.head_norms else Gain("rows", by_head)
        queries = 2 * widths[0] if model.family.gated else widths[0]  # each head is followed by its gate
        add(packing.qkv[0], "q", sum(widths) if fused else queries, model.hidden, query_gain)
        if not fused:
            add(packing.qkv[1], "k", widths[1], model.hidden, None)
            add(packing.qkv[2], "v", widths[2], model.hidden, None)
        add(packing.output, "o", model.hidden, widths[0], Gain("columns", by_head))
        if self.has_sinks(model):
            heads = (self.query_heads,)
            specs[SINK_LOGITS] = TensorSpec(heads, "k", Gain("offset", heads), logarithmic=True)
        for name, size in self.norm_sizes(model, "q").items():
            offset = model.family.norm_gain_offset if name.endswith("weight") else 0
            specs[name] = TensorSpec(size, "q", Gain("elements", size, offset or 0))
        return specs | {name: TensorSpec(size, "k") for name, size in self.norm_sizes(model, "k").items()}

    def norm_sizes(self, model: ModelSizes, part: str) -> dict[str, tuple[int, ...]]:
        """The tensors of the norm on "q" or "k". Gains come first, in head order."""
        if (norms := model.head_norms) is None:
            return {}
        place = "qk".index(part)
        module, heads, size = norms.modules[place], self.head_counts[place], self.head_dim
        if norms.layout == "modules":
            return {f"{module}.{head}.weight": (size,) for head in range(heads)}
        sizes = {"shared": (size,), "full_width": (heads * size,), "rows": (heads, size)}
        names = ["weight", "bias"] if norms.bias else ["weight"]
        return {f"{module}.{name}": sizes[norms.layout] for name in names}

    def entry(self, model: ModelSizes) -> dict[str, Any]:
        if self.stated_heads(model) == model.stock_shape.cached_heads:
            return dict(STOCK_ENTRY)
        return super().entry(model) | {"bias": bool(model.biases)}

    @classmethod
    def from_entry(cls, fields: dict[str, Any]) -> Self:
        """`bias` repeats what the family's own keys say."""
        return cls(**{key: value for key, value in fields.items() if key != "bias"})

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        from .grouped_attention import GroupedAttention

        if family.native_groups:
            return self._with_own_heads(stock, index)
        settings = config.to_dict()
        return GroupedAttention(
            config,
            index,
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            bias=bool(family.biased_parts(settings)),
            scaling=stock.scaling,
            attention_dropout=family.setting(settings, "attention_dropout") or 0.0,
            output_dropout=family.setting(settings, "output_dropout") or 0.0,
        )

    def _with_own_heads(self, stock: Any, index: int) -> Any:
        if stock.config.num_key_value_heads == self.kv_heads:
            return stock
        narrower = copy(stock.config)
        narrower.num_key_value_heads = self.kv_heads
        attention = type(stock)(narrower, index)
        attention.config = stock.config  # so that it follows the model's choice of kernel
        return attention
