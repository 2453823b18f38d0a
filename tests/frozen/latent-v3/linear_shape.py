"""The shape of a linear-attention layer, as a checkpoint's config gives it. No torch."""

from dataclasses import dataclass

CONVOLUTION_WIDTH = 4


@dataclass(frozen=True)
class LinearShape:
    """Where one kind of head is scarcer than another, each serves a run of consecutive ones."""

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

    def state_bytes(self, bytes_a_number: int) -> int:
        """The matrices are fp32. The convolution's last inputs are in the model's dtype."""
        recent = (CONVOLUTION_WIDTH - 1) * sum(self.widths.values()) if self.gated else 0
        return 4 * self.states * self.key_dim * self.value_dim + bytes_a_number * recent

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
