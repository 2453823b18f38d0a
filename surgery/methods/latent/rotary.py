"""Split rotated keys into one small rotary key that all heads share, and a position-free key for each.

The position-free key approximates RoPE by its average rotation over the distances that its head attends to.
The rotary key fits what varies about that average, which is the MQA problem on centred kernels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import regularised, row_scale
from surgery.methods.fit.key_problem import KeyProblem, pose, rotary_basis
from surgery.methods.statistics import AttentionStatistics
from surgery.modeling.latent_shape import LatentShape

ROUNDS = 10
# A head ignores distant tokens only while their logits stay low, so every distance counts a little.
BROAD_WEIGHT = 0.1
# The share of attention taken to lie so far back that every frequency has rotated. Without it, one that
# barely rotates in a sequence is read with huge weights, which the position-free key must then cancel.
FAR_WEIGHT = 1e-3
MOST_NOISE_SHARE = 100.0  # such a dimension is as good as dropped
TINY = 1e-60


@dataclass(frozen=True)
class SplitKeys:
    queries: Tensor  # [query_heads, rope_dim + head_dim, inputs]
    rotary: Tensor  # [rope_dim, inputs]
    free: Tensor  # [query_heads, head_dim, inputs]
    frequencies: Tensor  # [rope_dim / 2]: the place of each pair's among the source's


class KeySplitter:
    """Holds what every width of rotary key shares.

    `noise` is the variance that rounding will add to the cached key, over its mean square. The fit then
    leaves to the position-free key what is large and barely rotates.
    """

    def __init__(self, weights: AttentionWeights, statistics: AttentionStatistics, noise: float = 0) -> None:
        self._weights, self._statistics, self._noise = weights, statistics, noise
        self._keys = weights.k.repeat_interleave(len(weights.q) // weights.kv_heads, dim=0)
        self._basis = rotary_basis(statistics.rotary_pairs, weights.head_dim, weights.k.device)

    @cached_property
    def _posed(self) -> tuple[KeyProblem, Tensor]:
        return pose(self._weights, _about_the_mean_phase(self._statistics), 1, self._basis)

    def split(self, shape: LatentShape, rounds: int = ROUNDS) -> SplitKeys:
        weights, statistics, keys, basis = self._weights, self._statistics, self._keys, self._basis
        if not shape.rope_dim:
            return SplitKeys(weights.q, keys[0, :0], keys, torch.zeros(0, dtype=torch.long))
        (problem, features), pairs = self._posed, statistics.rotary_pairs
        frequencies, sharing = _strongest_components(problem, pairs, shape)
        problem = replace(problem, channels=torch.cat([frequencies, frequencies + pairs]))
        for _ in range(rounds):
            mixing = problem.best_mixing(sharing)
            if self._noise:
                shares = self._noise * _noise_shares(problem, sharing, mixing, statistics.later_mass)
                problem = replace(problem, rounding=statistics.later_mass[:, None] * shares)
            sharing = problem.best_sharing(mixing)
        shared = sharing @ features
        scale = row_scale(keys, weights.hidden).mean() / row_scale(shared, weights.hidden)
        shared, mixing = (shared * scale)[0], problem.best_mixing(sharing * scale)[0]

        free = _position_free(basis @ keys.to(basis), mixing, shared, problem.channels, statistics)
        free[:, : 2 * pairs] *= statistics.sampled_queries.rotary_gain**2
        to_real = rotary_basis(len(frequencies), shape.rope_dim, keys.device).mH
        queries = torch.cat([(to_real @ mixing.mH @ basis).real @ weights.q, weights.q], dim=1)
        return SplitKeys(queries, (to_real @ shared).real, (basis.mH @ free).real, frequencies)


def _noise_shares(problem: KeyProblem, sharing: Tensor, mixing: Tensor, mass: Tensor) -> Tensor:
    """A balanced key's noise is alike in every dimension, so it is a larger share of a weak one."""
    cached = ((sharing @ problem.covariance) * sharing.conj()).sum(dim=-1).real[0]
    cached = cached + (sharing @ problem.anchors)[0, :, 0].abs().square()
    read = mass @ ((problem.query_moment @ mixing) * mixing.conj()).sum(dim=-2).real[0]
    balanced = (cached * read).clamp(min=TINY).sqrt()
    return (balanced.mean() / balanced).clamp(max=MOST_NOISE_SHARE)


def _about_the_mean_phase(statistics: AttentionStatistics) -> AttentionStatistics:
    def without(kernel: Tensor, cross: Tensor, mass: Tensor) -> Tensor:
        # A trace of the whole kernel stays, or rounding would leave some of these indefinite.
        return kernel - cross[:, :, None] * cross[:, None].conj() / ((1 + 1e-6) * mass[:, None, None] + TINY)

    mass, rope_phases = statistics.later_mass, statistics.rope_phases[1:]
    centre = statistics.phase_sum / (mass[:, None] + TINY)
    # Alike for each octave.
    shares = F.normalize(1 / torch.arange(1, len(rope_phases) + 1).to(mass), p=1, dim=0)
    # Their covariance, plus the offset of their mean from each head's own.
    average = shares.to(rope_phases) @ rope_phases
    deviations, offset = rope_phases - average, average - centre
    spread = (deviations.T * shares) @ deviations.conj() + offset[:, :, None] * offset[:, None].conj()
    broad = BROAD_WEIGHT * mass[:, None, None] * spread
    rotating = torch.arange(rope_phases.shape[1], device=mass.device) < 2 * statistics.rotary_pairs
    broad += FAR_WEIGHT * mass[:, None, None] * rotating.diag()
    anchor_kernel = without(statistics.anchor_kernel, statistics.first_cross, statistics.first_mass)
    return replace(
        statistics,
        distance_kernel=without(statistics.distance_kernel, statistics.phase_sum, mass) + broad,
        anchor_kernel=anchor_kernel + F.pad(broad, (0, rope_phases.shape[1]) * 2),
    )


def _strongest_components(problem: KeyProblem, pairs: int, shape: LatentShape) -> tuple[Tensor, Tensor]:
    """Principal components of each frequency across heads, as in TransMLA: their frequencies, and their B."""
    head_dim, count, device = shape.head_dim, shape.rope_dim // 2, problem.covariance.device
    each = torch.arange(pairs, device=device)
    rows = each[:, None] + head_dim * problem.own_keys.to(device)  # [pairs, query heads]: among the features

    def diagonal(by_head: Tensor, offset: int = 0) -> Tensor:
        return by_head[0][:, each + offset, each + offset].real.clamp(min=0).T

    asked = diagonal(problem.query_moment)
    weight = asked * diagonal(problem.distance_kernel)
    moment = problem.covariance[0][rows[:, :, None], rows[:, None]]
    for anchor in (0, 1):
        share = (asked * diagonal(problem.anchor_kernel, anchor * head_dim)).sum(1) / (weight.sum(1) + TINY)
        constant = problem.anchors[0, rows, anchor]
        moment += share[:, None, None] * constant[:, :, None] * constant[:, None].conj()
    weight = weight.sqrt()
    moment *= weight[:, :, None] * weight[:, None]
    energies, directions = torch.linalg.eigh(moment)
    if shape.normed and count <= pairs:  # stock DeepSeek can only space its frequencies evenly
        frequencies, components = each[:: pairs // count][:count], torch.full((count,), -1, device=device)
    else:
        ranked = energies.flatten().argsort(descending=True)
        chosen = ranked[torch.arange(count) % len(ranked)].sort().values
        frequencies, components = chosen // shape.query_heads, chosen % shape.query_heads
    coefficients = directions[frequencies, :, components].conj() * weight[frequencies]
    sharing = moment.new_zeros(2, count, problem.covariance.shape[-1])
    sharing[0].scatter_add_(1, rows[frequencies], coefficients)
    sharing[1].scatter_add_(1, rows[frequencies] + pairs, coefficients.conj_physical())
    return frequencies, sharing.flatten(0, 1)[None]


def _position_free(
    keys: Tensor, mixing: Tensor, shared: Tensor, channels: Tensor, statistics: AttentionStatistics
) -> Tensor:
    """The unrotated key that best fits what the shared key leaves of each head's. All are complex."""

    def remainder(rope_phases: Tensor, own: Tensor, common: Tensor) -> Tensor:
        return rope_phases[..., None] * own - (mixing * rope_phases[:, None, channels]) @ common

    free = remainder(statistics.phase_sum / (statistics.later_mass[:, None] + TINY), keys, shared)

    # The logit gap between first tokens and the rest is fitted separately, at the cost of a little variance.
    anchors, by_anchor = statistics.anchors.to(keys), statistics.first_cross.chunk(2, dim=1)
    wanted = sum(
        remainder(rope_phases, keys @ anchor[:, None], shared @ anchor[:, None])
        for rope_phases, anchor in zip(by_anchor, anchors, strict=True)
    )
    gap = statistics.anchors[1] - statistics.anchors[0]
    detector = torch.linalg.solve(regularised(statistics.key_covariance, 1e-3), gap)
    first_mass, later_mass = (mass[:, None, None] for mass in (statistics.first_mass, statistics.later_mass))
    shortfall = wanted - first_mass * (free @ gap.to(keys)[:, None])
    return free + shortfall * detector / (first_mass * (detector @ gap) + later_mass + TINY)
