"""The three data-free conversions of the GQA paper (Ainslie et al., 2023, sections 2.1 and 3.3)."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from surgery.attention import AttentionWeights


def mean_pool(weights: AttentionWeights, groups: int, _: torch.Generator) -> AttentionWeights:
    """Average each run of consecutive heads, in fp32."""
    return _share(weights, groups, lambda members: members.mean(dim=1, dtype=torch.float32))


def first_head(weights: AttentionWeights, groups: int, _: torch.Generator) -> AttentionWeights:
    """Keep the first head of each run."""
    return _share(weights, groups, lambda members: members[:, 0])


def random_heads(weights: AttentionWeights, groups: int, generator: torch.Generator) -> AttentionWeights:
    """Start each shared head from scratch: Gaussian at the scale of the heads it replaces, with no bias."""

    def draw(members: Tensor) -> Tensor:
        scale = members[..., : weights.hidden].float().std()
        heads = torch.randn(members[:, 0].shape, generator=generator) * scale
        heads[..., weights.hidden :] = 0
        return heads

    return _share(weights, groups, draw)


def _share(weights: AttentionWeights, groups: int, merge: Callable[[Tensor], Tensor]) -> AttentionWeights:
    """`merge` takes [groups, heads per group, head_dim, inputs] to [groups, head_dim, inputs]."""
    k, v = (merge(heads.unflatten(0, (groups, -1))) for heads in (weights.k, weights.v))
    return replace(weights, k=k, v=v)


POOLING = {"mean": mean_pool, "first": first_head, "random": random_heads}
