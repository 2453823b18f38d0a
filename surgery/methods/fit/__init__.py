"""Share K/V heads by least squares, from statistics of real text. docs/methods/fit.md says why."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.grouping import merge_losses, partition
from surgery.methods.fit.keys import blend_keys, key_covariances, share_keys
from surgery.methods.fit.norms import with_norms
from surgery.methods.fit.values import blend_values, refit_values, share_values, value_covariances
from surgery.methods.statistics import AttentionStatistics

# One attempt for each: how much keys count beside values in choosing the groups.
KEY_SHARES = (1.0, 0.5, 0.25)

Keys = Callable[[AttentionWeights, AttentionStatistics, int], tuple[AttentionWeights, Tensor]]
Values = Callable[[AttentionWeights, AttentionStatistics, int], AttentionWeights]


@dataclass(frozen=True)
class Attempt:
    error: float
    fitted: AttentionWeights
    members: Tensor


def fit_heads(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int
) -> tuple[AttentionWeights, list[list[int]]]:
    """The new weights, and the source's K/V heads that each shared head stands for. Expects float64."""
    best = _measured_fit(weights, statistics, groups)
    return best.fitted, best.members.tolist()


def _measured_fit(weights: AttentionWeights, statistics: AttentionStatistics, groups: int) -> Attempt:
    if statistics.sampled_queries.reaches_clip():  # no change of basis passes through a clip
        return _best_attempt(weights, statistics, groups, blend_keys, blend_values)
    # A norm undoes part of a change of basis, so there the queries may be better left as they are.
    ways = [share_keys] if weights.k_norm is None else [share_keys, blend_keys]
    values = share_values if weights.gate is None else blend_values  # nor through a gate on each dimension
    attempts = (_best_attempt(weights, statistics, groups, way, values) for way in ways)
    best = min(attempts, key=lambda attempt: attempt.error)
    if weights.gate is not None:
        return best
    grouped, order = _reordered(weights, best.members)
    refitted = refit_values(grouped, best.fitted, statistics.reordered(order), order)
    error = statistics.sampled_queries.errors(refitted, order).total
    return Attempt(error, refitted, best.members) if error < best.error else best


def _best_attempt(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int, keys: Keys, values: Values
) -> Attempt:
    """Least squares is inexact for large logit errors, so each attempt weights heads by measured error."""
    value_losses = merge_losses(value_covariances(weights, statistics)) if groups > 1 else None
    members, best, moment = torch.arange(weights.kv_heads)[None], None, statistics.input_moment
    for key_share in KEY_SHARES:
        if value_losses is not None:
            key_losses = merge_losses(key_covariances(weights.without_norms(moment), statistics))
            key_losses *= key_share * value_losses.sum() / (key_losses.sum() + 1e-60)
            members = partition((key_losses + value_losses).cpu(), groups)
        grouped, order = _reordered(weights, members)
        by_head = statistics.reordered(order)
        fitted, predicted = keys(grouped.without_norms(moment), by_head, groups)
        fitted = values(with_norms(fitted, grouped, moment), by_head, groups)
        errors = statistics.sampled_queries.errors(fitted, order)
        factors = _error_ratio(errors.from_keys, predicted)[order.argsort()]
        # After the first correction, half steps, since whole ones oscillate.
        statistics = statistics.reweighted(factors if best is None else factors.sqrt())
        if best is None or errors.total < best.error:
            best = Attempt(errors.total, fitted, members)
    assert best is not None
    return best


def _reordered(weights: AttentionWeights, members: Tensor) -> tuple[AttentionWeights, Tensor]:
    """With each group's heads side by side. Also returns the new order of the query heads."""
    kv_order, readers = members.flatten(), len(weights.q) // weights.kv_heads
    order = (kv_order[:, None] * readers + torch.arange(readers)).flatten()
    q, k, v, o = weights.q[order], weights.k[kv_order], weights.v[kv_order], weights.o[:, order]
    q_norm, k_norm = weights.q_norm, weights.k_norm
    if q_norm and k_norm:
        q_norm, k_norm = q_norm.reordered(order), k_norm.reordered(kv_order)
    sinks, gate = (None if each is None else each[order] for each in (weights.sinks, weights.gate))
    return replace(weights, q=q, k=k, v=v, o=o, q_norm=q_norm, k_norm=k_norm, sinks=sinks, gate=gate), order


def _error_ratio(measured: Tensor, predicted: Tensor) -> Tensor:
    """Their ratio, relative to the whole layer's. For a head with hardly any error it tends to 1."""
    measured, predicted = (errors / (errors.mean() + 1e-60) + 0.01 for errors in (measured, predicted))
    return measured / predicted
