"""The shape of a latent-attention layer, as a checkpoint's config gives it. No torch."""

from dataclasses import dataclass

ROPE_FREQUENCIES = "rope_frequencies"  # the place of each pair's frequency among the model's
LATENT_GAIN = "latent_gain"  # the norm's. Training has no need of it, since the up-projections follow
BUFFERS = ROPE_FREQUENCIES, LATENT_GAIN


@dataclass(frozen=True)
class LatentShape:
    query_heads: int
    head_dim: int  # of each head's values, and of its position-free keys
    latent_dim: int
    rope_dim: int
    normed: bool  # whether an RMSNorm acts on the latent
    bias: bool
    output_bias: bool

    def __post_init__(self) -> None:
        sizes = self.query_heads, self.head_dim, self.latent_dim, self.rope_dim + 1
        if any(type(size) is not int or size < 1 for size in sizes) or self.rope_dim % 2:
            raise ValueError(f"There is no such latent layer: {self}")

    @property
    def cached(self) -> int:
        """Numbers a token."""
        return self.latent_dim + self.rope_dim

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
            LATENT_GAIN: (self.latent_dim * self.normed,),
            ROPE_FREQUENCIES: (self.rope_dim // 2,),
        }
        for name, (outputs, inputs, bias) in projections.items():
            shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs * bias,)}
        return {name: shape for name, shape in shapes.items() if all(shape)}
