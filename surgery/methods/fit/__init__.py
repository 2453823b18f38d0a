"""Share K/V heads in closed form, from statistics of real text. docs/fit.md gives the reasoning."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.attention import AttentionWeights
from surgery.calibration.statistics import AttentionStatistics
from surgery.methods.fit.grouping import merge_losses, partition
from surgery.methods.fit.keys import key_likeness, share_keys
from surgery.methods.fit.values import share_values, value_likeness


def fit_heads(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int
) -> tuple[AttentionWeights, list[list[int]]]:
    """The new weights, and the source's K/V heads that each shared head stands for. Expects float64."""
    members = torch.arange(weights.kv_heads)[None]
    if groups > 1:
        losses = merge_losses(key_likeness(weights, statistics)) + merge_losses(value_likeness(weights, statistics))
        members = partition(losses.cpu(), groups)
    readers = _query_heads(members, len(weights.q) // weights.kv_heads)
    order = readers.flatten()
    weights = replace(
        weights,
        q=weights.q[order],
        k=weights.k[members.flatten()],
        v=weights.v[members.flatten()],
        o=weights.o[:, order],
    )
    statistics = statistics.reordered(order)
    return share_values(share_keys(weights, statistics, groups), statistics, groups), members.tolist()


def _query_heads(members: Tensor, per_kv_head: int) -> Tensor:
    return members[..., None] * per_kv_head + torch.arange(per_kv_head)
