"""The shape of a linear-attention layer, as a checkpoint's config gives it. No torch."""

from dataclasses import dataclass
from typing import Any

from .family import Family
from .layer_shape import Gain, LayerShape, ModelSizes, Part, TensorSpec

CONVOLUTION_WIDTH = 4
EPSILON = 1e-6  # of its norms
_PARTS: dict[str, Part] = {"q_": "q", "k_": "k", "o_": "o"}  # by prefix. The gates and the norm count as V


@dataclass(frozen=True)
class LinearShape(LayerShape):
    """Where head counts differ, each of the fewer heads serves consecutive ones of the others."""

    kind, first_format, recurrent, own_masks = "linear", 2, True, True

    mixer: str
    query_heads: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    output_bias: bool

    def __post_init__(self) -> None:
        sizes = self.query_heads, self.key_heads, self.value_heads, self.key_dim, self.value_dim
        if self.mixer not in ("gated-delta", "plain") or any(type(n) is not int or n < 1 for n in sizes):
            raise ValueError(f"There is no such linear layer: {self}")

    @property
    def gated(self) -> bool:
        return self.mixer == "gated-delta"

    @property
    def states(self) -> int:
        """How many [key_dim, value_dim] matrices a sequence keeps."""
        return max(self.key_heads, self.value_heads)

    @property
    def output_heads(self) -> int:
        return max(self.query_heads, self.states)

    @property
    def widths(self) -> dict[str, int]:
        return {
            "q": self.query_heads * self.key_dim,
            "k": self.key_heads * self.key_dim,
            "v": self.value_heads * self.value_dim,
        }

    def products(self, tokens: int) -> int:
        return 3 * self.states * self.key_dim * self.value_dim

    def state_bytes(self, itemsize: int) -> int:
        """The matrices are fp32. The convolution's last inputs are in the model's dtype."""
        recent = (CONVOLUTION_WIDTH - 1) * sum(self.widths.values()) if self.gated else 0
        return 4 * self.states * self.key_dim * self.value_dim + itemsize * recent

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        from .linear_attention import LinearAttention

        return LinearAttention(config.hidden_size, index, self)

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        gains = {
            "o_proj.weight": Gain("columns", (self.output_heads, self.value_dim)),
            "A_log": Gain("offset", (self.states,)),
        }
        return {
            name: TensorSpec(size, _PARTS.get(name[:2], "v"), gains.get(name), name in ("A_log", "dt_bias"))
            for name, size in self.tensor_shapes(model.hidden).items()
        }

    def tensor_shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        outputs = self.output_heads * self.value_dim
        shapes: dict[str, tuple[int, ...]] = {
            f"{part}_proj.weight": (width, hidden) for part, width in self.widths.items()
        }
        shapes |= {"o_proj.weight": (hidden, outputs), "norm_gain": (self.value_dim,)}
        if self.output_bias:
            shapes["o_proj.bias"] = (hidden,)
        if self.gated:
            shapes |= {f"{part}_taps": (width, CONVOLUTION_WIDTH) for part, width in self.widths.items()}
            shapes |= {
                "z_proj.weight": (outputs, hidden),
                "a_proj.weight": (self.states, hidden),
                "b_proj.weight": (self.states, hidden),
                "A_log": (self.states,),
                "dt_bias": (self.states,),
            }
        return shapes
