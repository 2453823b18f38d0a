"""A layer's attention weights in a layout that is the same for every family. Methods see only this."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class _Tensors:
    def to(self, *where: Any) -> Self:
        movable = {name: t for name, t in vars(self).items() if isinstance(t, Tensor | _Tensors)}
        return replace(self, **{name: t.to(*where) for name, t in movable.items()})


@dataclass(frozen=True)
class HeadNorm(_Tensors):
    gain: Tensor  # [heads, head_dim], or [1, head_dim] if they share it
    bias: Tensor | None  # [1, head_dim]
    shared: bool
    centred: bool
    across_heads: bool  # one norm over all heads, and not one for each
    epsilon: float

    def __call__(self, heads: Tensor) -> Tensor:
        """Of [heads, tokens, head_dim]."""
        heads = heads - heads.mean(dim=-1, keepdim=True) if self.centred else heads
        square = heads.square().mean(dim=(0, 2) if self.across_heads else 2, keepdim=True)
        heads = heads * (square + self.epsilon).rsqrt() * self.gain[:, None]
        return heads if self.bias is None else heads + self.bias

    def for_heads(self, gain: Tensor) -> "HeadNorm":
        """With these gains, unless all heads share one."""
        return self if self.shared else replace(self, gain=gain)

    def reordered(self, order: Tensor) -> "HeadNorm":
        return self if self.shared else replace(self, gain=self.gain[order])

    def standardised(self, rows: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
        """[heads, head_dim, inputs] weights divided by this norm's typical divisor, and that divisor."""
        rows = rows - rows.mean(dim=1, keepdim=True) if self.centred else rows
        square = ((rows @ moment) * rows).sum(dim=2, keepdim=True)
        size = square.mean(dim=(0, 1) if self.across_heads else 1, keepdim=True).add(self.epsilon).sqrt()
        return rows / size, size

    def folded(self, rows: Tensor, moment: Tensor) -> Tensor:
        """Weights that do the work of `rows` and this norm, on inputs of the given second moment."""
        rows = self.standardised(rows, moment)[0] * self.gain[..., None]
        return rows if self.bias is None else rows + F.pad(self.bias[..., None], (rows.shape[2] - 1, 0))


@dataclass(frozen=True)
class AttentionWeights(_Tensors):
    """Head-major weights. A bias is a last input column, so whatever mixes heads carries it along.

    Query head i reads K/V head i // (query_heads / kv_heads). RoPE pairs each dimension i with i + half.
    """

    q: Tensor  # [query_heads, head_dim, hidden (+ 1)]
    k: Tensor  # [kv_heads, head_dim, hidden (+ 1)]
    v: Tensor  # [kv_heads, head_dim, hidden (+ 1)]
    o: Tensor  # [hidden, query_heads, head_dim]
    o_bias: Tensor | None  # [hidden]
    q_norm: HeadNorm | None = None
    k_norm: HeadNorm | None = None
    clip: float | None = None  # the largest size of any query, key or value
    sinks: Tensor | None = None  # [query_heads]
    gate: Tensor | None = None  # like `q`. Its sigmoid multiplies each head's output, by element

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

    def projected(self, part: str, inputs: Tensor) -> Tensor:
        """The "q", "k" or "v" of [tokens, inputs], before RoPE: [heads, tokens, head_dim]."""
        heads, norm = project(inputs, getattr(self, part)), getattr(self, f"{part}_norm", None)
        heads = heads if self.clip is None else heads.clamp(-self.clip, self.clip)
        return heads if norm is None else norm(heads)

    def without_norms(self, moment: Tensor) -> "AttentionWeights":
        if self.q_norm is None or self.k_norm is None:
            return self
        q, k = self.q_norm.folded(self.q, moment), self.k_norm.folded(self.k, moment)
        return replace(self, q=q, k=k, q_norm=None, k_norm=None)


def project(inputs: Tensor, heads: Tensor) -> Tensor:
    return F.linear(inputs, heads.flatten(0, 1)).unflatten(1, heads.shape[:2]).transpose(0, 1)


def pairs_as_halves(size: int, rotated: int | None = None) -> Tensor:
    """The order that moves each pair of neighbours to i and i + half, in the first `rotated` dimensions."""
    rotated = size if rotated is None else rotated
    return torch.cat([torch.arange(rotated).view(-1, 2).T.flatten(), torch.arange(rotated, size)])
