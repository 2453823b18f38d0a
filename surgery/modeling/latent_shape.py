"""The shape of a latent-attention layer, as a checkpoint's config gives it. No torch."""

from dataclasses import dataclass, replace
from typing import Any, Self

from .family import Family
from .layer_shape import Gain, LayerShape, ModelSizes, Part, TensorSpec

ROPE_FREQUENCIES = "rope_frequencies"  # the place of each pair's frequency among the model's
LATENT_GAIN = "latent_gain"  # of the norm. It is not trained, since the up-projections follow it
BUFFERS = ROPE_FREQUENCIES, LATENT_GAIN
# By the first word of a tensor's name.
_PARTS: dict[str, Part] = {"q": "q", "rope": "k", "k": "k", "latent": "v", "v": "v", "o": "o"}


@dataclass(frozen=True)
class LatentShape(LayerShape):
    kind, first_format = "latent", 3
    label, cached_heads = "MLA", 1

    query_heads: int
    head_dim: int  # of each head's values, and of its position-free keys
    latent_dim: int
    rope_dim: int
    normed: bool  # whether an RMSNorm acts on the latent
    bias: bool
    output_bias: bool
    window: int | None = None

    def __post_init__(self) -> None:
        sizes = self.query_heads, self.head_dim, self.latent_dim, self.rope_dim + 1
        if any(type(size) is not int or size < 1 for size in sizes) or self.rope_dim % 2:
            raise ValueError(f"There is no such latent layer: {self}")

    @property
    def cached_numbers(self) -> int:
        return self.latent_dim + self.rope_dim

    def products(self, tokens: int) -> int:
        return self.query_heads * (2 * self.latent_dim + self.rope_dim) * min(tokens, self.window or tokens)

    def without_rotary(self, hidden: int) -> Self:
        return replace(self, latent_dim=min(hidden, self.cached_numbers), rope_dim=0)

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        from .latent_attention import LatentAttention

        built = LatentAttention(
            config.hidden_size, index, self, stock.scaling, family.rotary_table == "pairs"
        )
        built.config = config
        return built

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        gains = dict.fromkeys(
            ("q_proj.weight", "q_proj.bias"), Gain("rows", (self.query_heads, self.head_dim + self.rope_dim))
        )
        gains["o_proj.weight"] = Gain("columns", (self.query_heads, self.head_dim))
        return {
            name: TensorSpec(size, None if name in BUFFERS else _PARTS[name.split("_")[0]], gains.get(name))
            for name, size in self.tensor_shapes(model.hidden).items()
        }

    def tensor_shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        width = self.query_heads * self.head_dim
        projections = {  # outputs, inputs, and whether it has a bias
            "q_proj": (width + self.query_heads * self.rope_dim, hidden, self.bias),
            "latent_proj": (self.latent_dim, hidden, self.bias),
            "rope_proj": (self.rope_dim, hidden, self.bias),
            "k_up_proj": (width, self.latent_dim, False),
            "v_up_proj": (width, self.latent_dim, self.bias),
            "o_proj": (hidden, width, self.output_bias),
        }
        shapes: dict[str, tuple[int, ...]] = {
            LATENT_GAIN: (self.latent_dim if self.normed else 0,),
            ROPE_FREQUENCIES: (self.rope_dim // 2,),
        }
        for name, (outputs, inputs, bias) in projections.items():
            shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs if bias else 0,)}
        return {name: shape for name, shape in shapes.items() if all(shape)}
