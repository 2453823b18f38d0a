"""The inputs of a model's attention kernel, and the attention weights that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionCall:
    """For one sequence: after RoPE, with the layer's own mask."""

    inputs: Tensor  # [tokens, hidden], which the three were projected from
    query: Tensor  # [query_heads, tokens, head_dim]
    key: Tensor  # [kv_heads, tokens, head_dim]
    value: Tensor  # [kv_heads, tokens, head_dim]
    visible: Tensor | None  # [tokens, tokens]; None is plain causal
    scaling: float
    cap: float | None  # logits approach this, by a tanh
    position_embeddings: tuple[Tensor, Tensor] | None  # cos and sin, [1, tokens, rotated dimensions]


def attention_from(logits: Tensor, visible: Tensor, cap: float | None) -> Tensor:
    """Overwrites `logits`."""
    logits = logits if cap is None else logits.div_(cap).tanh_().mul_(cap)
    return logits.masked_fill_(~visible, -torch.inf).softmax(dim=-1)
