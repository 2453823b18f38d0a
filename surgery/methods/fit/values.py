"""Shared values: the subspace of a group's values that its output projections read most of."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.attention import AttentionWeights
from surgery.calibration.statistics import AttentionStatistics
from surgery.methods.fit.algebra import head_covariances, power, regularised, row_scale


def value_likeness(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    return head_covariances(_as_read(weights, statistics), statistics.value_covariance)


def share_values(weights: AttentionWeights, statistics: AttentionStatistics, groups: int) -> AttentionWeights:
    """Each run of consecutive heads gets one V, and O is mixed to read it."""
    covariance, head_dim = statistics.value_covariance, weights.head_dim
    stacked = _as_read(weights, statistics).unflatten(0, (groups, -1)).flatten(1, 2)
    directions = torch.linalg.eigh(stacked @ covariance @ stacked.mT).eigenvectors[..., -head_dim:]
    shared = directions.mT @ stacked  # [groups, head_dim, inputs]
    shared = shared * row_scale(weights.v, weights.hidden).mean() / row_scale(shared, weights.hidden)

    # Each head's own values, regressed on the shared ones.
    weighted = shared @ covariance
    predictor = torch.linalg.solve(regularised(weighted @ shared.mT, 1e-9), weighted)
    mixing = weights.v.unflatten(0, (groups, -1)) @ predictor.mT[:, None]
    readers = len(weights.q) // len(weights.v)
    o = torch.einsum("nhd,hde->nhe", weights.o, mixing.flatten(0, 1).repeat_interleave(readers, dim=0))
    fitted = replace(weights, v=shared, o=o)
    if weights.o_bias is None:
        return fitted
    lost = _constant_output(weights, statistics) - _constant_output(fitted, statistics)
    return replace(fitted, o_bias=weights.o_bias + lost)


def _as_read(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    """V in the basis where a head's squared length is what it adds to the output."""
    metric = torch.einsum("nhd,nhe->hde", weights.o, weights.o) * statistics.value_energy[:, None, None]
    return power(metric.unflatten(0, (len(weights.v), -1)).sum(dim=1), 0.5) @ weights.v


def _constant_output(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    values = weights.v.repeat_interleave(len(weights.q) // len(weights.v), dim=0)
    mean = values @ (statistics.anchor_shares @ statistics.anchors)[..., None]
    return weights.o.flatten(1) @ mean.flatten()
