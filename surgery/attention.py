"""The one layout of a layer's attention weights. Methods see only this."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionWeights:
    """Head-major weights. A bias is a last input column, so whatever mixes heads carries it along.

    Query head i reads K/V head i // (query_heads / kv_heads).
    """

    q: Tensor  # [query_heads, head_dim, hidden (+ 1)]
    k: Tensor  # [kv_heads, head_dim, hidden (+ 1)]
    v: Tensor  # [kv_heads, head_dim, hidden (+ 1)]
    o: Tensor  # [hidden, query_heads, head_dim]
    o_bias: Tensor | None  # [hidden]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[0]

    @property
    def head_dim(self) -> int:
        return self.k.shape[1]

    @property
    def hidden(self) -> int:
        return self.o.shape[0]

    def output_metric(self) -> Tensor:
        """OᵀO for each query head: what an error in its values adds to the hidden state."""
        return torch.einsum("nhd,nhe->hde", self.o, self.o)

    def to(self, *where: object) -> "AttentionWeights":
        return replace(self, **{name: t.to(*where) for name, t in vars(self).items() if t is not None})
