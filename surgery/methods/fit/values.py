"""Shared values: the subspace of a group's values that its output projections read most of."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import head_covariances, power, regularised, row_scale, solve_sandwiches
from surgery.methods.statistics import AttentionStatistics

SPAN_IN_HEADS = 4
PRIOR_SHARE = 0.1
ROUNDS = 8


def value_covariances(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    return head_covariances(_output_weighted(weights, statistics), statistics.value_covariance)


def share_values(weights: AttentionWeights, statistics: AttentionStatistics, groups: int) -> AttentionWeights:
    """Give each run of consecutive heads one V, and change O to match."""
    shared = _principal_values(weights, statistics, groups, weights.head_dim)
    shared = shared * _to_ordinary_norms(shared, weights)

    # Each head's own values, regressed on the shared ones.
    weighted = shared @ statistics.value_covariance
    predictor = torch.linalg.solve(regularised(weighted @ shared.mT, 1e-9), weighted)
    mixing = weights.v.unflatten(0, (groups, -1)) @ predictor.mT[:, None]
    readers = len(weights.q) // len(weights.v)
    o = torch.einsum("nhd,hde->nhe", weights.o, mixing.flatten(0, 1).repeat_interleave(readers, dim=0))
    fitted = replace(weights, v=shared, o=o)
    if weights.o_bias is None:
        return fitted
    lost = _constant_output(weights, statistics) - _constant_output(fitted, statistics)
    return replace(fitted, o_bias=weights.o_bias + lost)


def blend_values(weights: AttentionWeights, statistics: AttentionStatistics, groups: int) -> AttentionWeights:
    """As `share_values`, with O left as it is: the mean of the heads, each weighted by how it is read."""
    metric = regularised(_read_metric(weights, statistics), 1e-6).unflatten(0, (groups, -1))
    read = (metric @ weights.v.unflatten(0, (groups, -1))).sum(dim=1)
    return replace(weights, v=torch.linalg.solve(metric.sum(dim=1), read))


def _read_metric(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    metric = weights.output_metric() * statistics.value_energy[:, None, None]
    return metric.unflatten(0, (len(weights.v), -1)).sum(dim=1)


def _output_weighted(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    """V in the basis where a head's squared length is what it adds to the output."""
    return power(_read_metric(weights, statistics), 0.5) @ weights.v


def _constant_output(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    values = weights.v.repeat_interleave(len(weights.q) // len(weights.v), dim=0)
    mean = values @ (statistics.anchor_shares @ statistics.anchors)[..., None]
    return weights.o.flatten(1) @ mean.flatten()


def refit_values(
    source: AttentionWeights, fitted: AttentionWeights, statistics: AttentionStatistics, order: Tensor
) -> AttentionWeights:
    """Solve V and O again, on the attention that each head has with its new keys.

    Heads attend to different tokens, so one shared dimension can serve each of them differently.
    """
    groups, covariance = fitted.kv_heads, statistics.value_covariance
    span = _principal_values(source, statistics, groups, SPAN_IN_HEADS * source.head_dim)
    own, cross = statistics.sampled_queries.moments(fitted, order, span)
    mass = own[:, -1:, -1:]
    feature_mean, wanted_mean = own[:, :-1, -1:] / mass, cross[..., -1:] / mass
    own, cross = own[:, :-1, :-1], cross[..., :-1]
    if source.o_bias is not None:
        own, cross = own - mass * feature_mean @ feature_mean.mT, cross - mass * wanted_mean @ feature_mean.mT

    # A few thousand queries miss rare tokens, so the covariance of all tokens is a prior.
    prior = PRIOR_SHARE * statistics.value_energy.view(groups, -1, 1, 1)
    weighted = (span @ covariance)[:, None]
    values = source.v.repeat_interleave(len(source.q) // len(source.v), dim=0).unflatten(0, (groups, -1))
    own = regularised(own.unflatten(0, (groups, -1)) + prior * (weighted @ span.mT[:, None]), 1e-7)
    cross = cross.unflatten(0, (groups, -1)) + prior * (values @ weighted.mT)
    metric = source.output_metric().unflatten(0, (groups, -1))

    def best_mixing(sharing: Tensor) -> Tensor:
        sharing = sharing[:, None]
        return torch.linalg.solve(
            regularised(sharing @ own @ sharing.mT, 1e-9), cross @ sharing.mT, left=False
        )

    sharing = torch.eye(source.head_dim, span.shape[1]).to(span).expand(groups, -1, -1)
    for _ in range(ROUNDS):
        mixing = best_mixing(sharing)
        read = mixing.mT @ metric
        sharing = solve_sandwiches(read @ mixing, own, (read @ cross).sum(dim=1), start=sharing)
    sharing = sharing * _to_ordinary_norms(sharing @ span, source)
    o = torch.einsum("nhd,hde->nhe", source.o, best_mixing(sharing).flatten(0, 1))
    refitted = replace(fitted, v=sharing @ span, o=o)
    if source.o_bias is None:
        return refitted
    mean = sharing[:, None] @ feature_mean.unflatten(0, (groups, -1))
    lost = source.o.flatten(1) @ wanted_mean.flatten() - o.flatten(1) @ mean.flatten()
    return replace(refitted, o_bias=source.o_bias + lost)


def _principal_values(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int, count: int
) -> Tensor:
    """Each group's strongest directions as its heads read them, strongest first: [groups, count, inputs]."""
    stacked = _output_weighted(weights, statistics).unflatten(0, (groups, -1)).flatten(1, 2)
    directions = torch.linalg.eigh(stacked @ statistics.value_covariance @ stacked.mT).eigenvectors
    return directions.flip(-1)[..., :count].mT @ stacked


def _to_ordinary_norms(shared: Tensor, source: AttentionWeights) -> Tensor:
    return row_scale(source.v, source.hidden).mean() / row_scale(shared, source.hidden)
