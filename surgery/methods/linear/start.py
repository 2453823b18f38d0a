"""A linear layer's first weights, from the softmax layer that it replaces."""

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.modeling.linear_shape import CONVOLUTION_WIDTH, LinearShape

# The copies of a head remember for different numbers of tokens, spread between these.
SHORTEST_MEMORY, LONGEST_MEMORY = 4, 64
NOISE = 0.1  # separates copies that would otherwise get the same gradients
VALUE_TAP = 0.3  # small enough that the SiLU after it is nearly linear
WRITE_LOGIT = -1.0


def starting_weights(
    source: AttentionWeights, shape: LinearShape, moment: Tensor, constant: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """All but O, which is left at 0 to be solved for.

    `moment` is the inputs' second moment. Their product with `constant` is near 1, which makes a bias.
    """

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(moment.device)

    def unit_rms(heads: Tensor) -> Tensor:
        return heads * (((heads @ moment) * heads).sum(dim=2).mean(dim=1) + 1e-12).rsqrt()[:, None, None]

    def basis(size: int) -> Tensor:
        """[size, head_dim]. It keeps inner products as well as that size allows."""
        if size == source.head_dim:
            return torch.eye(size, device=moment.device)
        side = max(size, source.head_dim)
        square = torch.randn(side, side, generator=generator)  # on the host, since MPS may have no QR
        return torch.linalg.qr(square).Q[:size, : source.head_dim].to(moment.device)

    def copied(heads: Tensor, count: int, change: Tensor) -> Tensor:
        """Centred, which also does away with any bias."""
        chosen = change @ heads[torch.arange(count) * len(heads) // count, :, : source.hidden]
        chosen = unit_rms(chosen - (chosen @ (moment @ constant))[..., None] * constant)
        return (chosen + NOISE * unit_rms(normal(*chosen.shape))).flatten(0, 1)

    weights = {name: moment.new_zeros(size) for name, size in shape.tensor_shapes(source.hidden).items()}
    keys = basis(shape.key_dim)
    weights["q_proj.weight"] = copied(source.q, shape.query_heads, keys)
    weights["k_proj.weight"] = copied(source.k, shape.key_heads, keys)
    weights["v_proj.weight"] = copied(source.v, shape.value_heads, basis(shape.value_dim))
    weights["norm_gain"] += 1
    if shape.gated:
        for part in "qkv":
            weights[f"{part}_taps"][:, CONVOLUTION_WIDTH - 1] = VALUE_TAP if part == "v" else 1
        weights["z_proj.weight"] += constant
        weights["dt_bias"] += _decay_bias(_memories(shape.states, len(source.q))).to(moment.device)
        weights["b_proj.weight"] += WRITE_LOGIT * constant
    return weights


def _decay_bias(memory: Tensor) -> Tensor:
    """The `dt_bias` at which a state fades by a factor of e over `memory` tokens."""
    return (1 / memory).expm1().log()


def _memories(states: int, source_heads: int) -> Tensor:
    copies = states // source_heads
    places = torch.linspace(0, 1, copies).repeat(source_heads) if copies > 1 else torch.full((states,), 0.5)
    return SHORTEST_MEMORY * (LONGEST_MEMORY / SHORTEST_MEMORY) ** places
