"""The inputs of a model's attention kernel, and the attention that follows from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surgery.modeling import window_kernel
from surgery.modeling.window_kernel import Reach


@dataclass(frozen=True)
class Heads:
    """What an attention kernel is given, after RoPE. The queries are those of the last keys."""

    query: Tensor  # [batch, query_heads, queries, head_dim]
    key: Tensor  # [batch, kv_heads, tokens, head_dim]
    value: Tensor
    scaling: float
    cap: float | None  # logits approach this, by a tanh
    reach: Reach | None  # the layer's own window
    position_embeddings: tuple[Tensor, Tensor] | None  # cos and sin, [1, tokens, rotated dimensions]
    sinks: Tensor | None = None  # [query_heads]: the layer's own

    def attended(self, reach: Reach | None = None) -> Tensor:
        """[batch, queries, query_heads, head_dim], within `reach` or else the layer's own."""
        reach, tokens = reach or self.reach, self.key.shape[2]
        if self.sinks is not None:
            reach = replace(reach or Reach(tokens), sink_logits=self.sinks)
        if reach is None and self.cap is None and self.query.shape[2] == tokens:
            return window_kernel.causal(self.query, self.key, self.value, self.scaling)
        return window_kernel.attend(
            self.query, self.key, self.value, self.scaling, reach or Reach(tokens), self.cap
        )

    def only(self, heads: list[int], readers: list[int]) -> "Heads":
        """Those K/V heads, and the query heads that read them."""
        if len(heads) == self.key.shape[1]:
            return self
        sinks = None if self.sinks is None else self.sinks[readers]
        return replace(
            self,
            query=self.query[:, readers],
            key=self.key[:, heads],
            value=self.value[:, heads],
            sinks=sinks,
        )

    def visible(self, rows: Tensor) -> Tensor:
        """[rows, tokens]: what the queries at those places see."""
        places = torch.arange(self.key.shape[2], device=rows.device)
        distance, reach = rows[:, None] - places, self.reach or Reach(len(places))
        return (distance >= 0) & ((distance < reach.window) | (places < reach.first_tokens))


Attend = Callable[[Heads], Tensor]  # as Heads.attended


@dataclass(frozen=True)
class AttentionCall:
    """For one sequence."""

    heads: Heads
    inputs: Tensor  # [tokens, hidden], which the heads were projected from
    positions: Tensor  # [tokens]


def attention_from(logits: Tensor, visible: Tensor, cap: float | None, sinks: Tensor | None = None) -> Tensor:
    """Overwrites `logits`, which with `sinks` are [heads, queries, tokens]."""
    logits = logits if cap is None else cap * logits.div_(cap).tanh_()
    attention = logits.masked_fill_(~visible, -torch.inf).softmax(dim=-1)
    if sinks is None:
        return attention
    return attention * (logits.logsumexp(dim=-1, keepdim=True) - sinks[:, None, None]).sigmoid()


def frequencies_of(position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
    """The rotation per token of each pair of dimensions, from tables that start at positions 0 and 1."""
    cos, sin = (table[0, 1].chunk(2)[0].float() for table in position_embeddings)
    return torch.atan2(sin, cos)
