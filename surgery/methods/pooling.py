"""The three data-free conversions of the GQA paper (Ainslie et al., 2023, sections 2.1 and 3.3)."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights

Merge = Callable[[Tensor], Tensor]  # from [groups, heads per group, ...] to [groups, ...]


def mean_pool(weights: AttentionWeights, groups: int, _: torch.Generator) -> AttentionWeights:
    """Average each run of consecutive heads, in fp32."""
    return _share(weights, groups, _mean, _mean)


def first_head(weights: AttentionWeights, groups: int, _: torch.Generator) -> AttentionWeights:
    """Keep the first head of each run."""
    return _share(weights, groups, _first, _first)


def random_heads(weights: AttentionWeights, groups: int, generator: torch.Generator) -> AttentionWeights:
    """Start each shared head from scratch: Gaussian at the scale of the heads it replaces, with no bias."""

    def draw(members: Tensor) -> Tensor:
        scale = members[..., : weights.hidden].float().std()
        heads = torch.randn(members[:, 0].shape, generator=generator) * scale
        heads[..., weights.hidden :] = 0
        return heads

    return _share(weights, groups, draw, _mean)


def _mean(members: Tensor) -> Tensor:
    """A group at a time, whose fp32 copy stays in the processor's cache."""
    return torch.stack([each.mean(dim=0, dtype=torch.float32) for each in members])


def _first(members: Tensor) -> Tensor:
    return members[:, 0]


def _share(weights: AttentionWeights, groups: int, merge: Merge, merge_gains: Merge) -> AttentionWeights:
    k, v = (merge(heads.unflatten(0, (groups, -1))) for heads in (weights.k, weights.v))
    if (norm := weights.k_norm) and not norm.shared:
        norm = norm.for_heads(merge_gains(norm.gain.unflatten(0, (groups, -1))))
    return replace(weights, k=k, v=v, k_norm=norm)


POOLING = {"mean": mean_pool, "first": first_head, "random": random_heads}
