"""Share K/V heads by least squares, from statistics of real text. docs/fit.md gives the reasoning."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surgery.attention import AttentionWeights
from surgery.calibration.statistics import AttentionStatistics
from surgery.methods.fit.grouping import merge_losses, partition
from surgery.methods.fit.keys import key_likeness, share_keys
from surgery.methods.fit.values import share_values, tailor_values, value_likeness

# One attempt for each: how much keys count beside values in choosing the groups.
KEY_SHARES = (1.0, 0.5, 0.25)


@dataclass(frozen=True)
class _Attempt:
    error: float
    fitted: AttentionWeights
    members: Tensor


def fit_heads(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int
) -> tuple[AttentionWeights, list[list[int]]]:
    """The new weights, and the source's K/V heads that each shared head stands for. Expects float64."""
    best = _best_attempt(weights, statistics, groups)
    grouped, order = _reordered(weights, best.members)
    tailored = tailor_values(grouped, best.fitted, statistics.reordered(order), order)
    helps = statistics.rehearsal.errors(tailored, order).total < best.error
    return tailored if helps else best.fitted, best.members.tolist()


def _best_attempt(weights: AttentionWeights, statistics: AttentionStatistics, groups: int) -> _Attempt:
    """A quadratic misjudges large logit errors, so each attempt weights heads by what the last one cost."""
    value_losses = merge_losses(value_likeness(weights, statistics)) if groups > 1 else None
    members, best = torch.arange(weights.kv_heads)[None], None
    for key_share in KEY_SHARES:
        if value_losses is not None:
            key_losses = merge_losses(key_likeness(weights, statistics))
            key_losses *= key_share * value_losses.sum() / (key_losses.sum() + 1e-60)
            members = partition((key_losses + value_losses).cpu(), groups)
        grouped, order = _reordered(weights, members)
        by_head = statistics.reordered(order)
        fitted, predicted = share_keys(grouped, by_head, groups)
        fitted = share_values(fitted, by_head, groups)
        errors = statistics.rehearsal.errors(fitted, order)
        factors = _misjudgement(errors.from_keys, predicted)[order.argsort()]
        # After the first correction, half steps: whole ones swing back and forth.
        statistics = statistics.reweighted(factors if best is None else factors.sqrt())
        if best is None or errors.total < best.error:
            best = _Attempt(errors.total, fitted, members)
    assert best is not None
    return best


def _reordered(weights: AttentionWeights, members: Tensor) -> tuple[AttentionWeights, Tensor]:
    """With each group's heads side by side. Also returns the new order of the query heads."""
    kv_order, readers = members.flatten(), len(weights.q) // weights.kv_heads
    order = (kv_order[:, None] * readers + torch.arange(readers)).flatten()
    q, k, v, o = weights.q[order], weights.k[kv_order], weights.v[kv_order], weights.o[:, order]
    return replace(weights, q=q, k=k, v=v, o=o), order


def _misjudgement(measured: Tensor, predicted: Tensor) -> Tensor:
    """Their ratio, relative to the whole layer's. For a head with hardly any error it tends to 1."""
    measured, predicted = (errors / (errors.mean() + 1e-60) + 0.01 for errors in (measured, predicted))
    return measured / predicted
