"""Shared keys, by alternating least squares on the error of the logits."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import head_covariances, power, row_scale
from surgery.methods.fit.key_problem import pose, rotary_basis
from surgery.methods.statistics import AttentionStatistics

ROUNDS = 15


def key_covariances(weights: AttentionWeights, statistics: AttentionStatistics) -> Tensor:
    basis = rotary_basis(statistics.rotary_pairs, weights.head_dim, weights.k.device)
    kernel = statistics.distance_kernel
    importance = kernel[:, :1, :1].real
    metric = basis @ (statistics.query_moment * importance).to(basis) @ basis.mH
    root = power(metric.unflatten(0, (weights.kv_heads, -1)).sum(dim=1), 0.5)
    covariances = basis @ head_covariances(weights.k, statistics.key_covariance).to(basis) @ basis.mH
    return root[:, None] @ (covariances * kernel.sum(dim=0) / (importance.sum() + 1e-60)) @ root


def share_keys(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int
) -> tuple[AttentionWeights, Tensor]:
    """Give each run of consecutive heads one K, and change Q to match. Also predicts heads' errors."""
    basis = rotary_basis(statistics.rotary_pairs, weights.head_dim, weights.k.device)
    head_dim = weights.head_dim
    problem, features = pose(weights, statistics, groups, basis)
    sharing = problem.strongest_head()
    for _ in range(ROUNDS):
        sharing = problem.best_sharing(problem.best_mixing(sharing))
    shared = sharing @ features  # [groups, head_dim, inputs]
    # Scaling a complex dimension commutes with RoPE. Ordinary norms train and quantise well.
    scale = row_scale(weights.k, weights.hidden).mean() / row_scale(shared, weights.hidden)
    if statistics.sampled_queries.source.k_norm:  # which the scale would not pass through
        scale = torch.ones_like(scale)
    mixing = problem.best_mixing(sharing * scale)
    errors = problem.logit_errors(sharing * scale, mixing).flatten()
    # Least squares shrinks the logits, which blurs attention, so their spread is restored.
    kept = problem.kept_variance(sharing * scale, mixing).clamp(max=1)
    mixing = (mixing * kept[..., None, None].clamp(min=0.25).rsqrt()).flatten(0, 1)
    k = (basis.mH @ (shared * scale)).real.clone()
    # Softmax ignores a shift of the unrotated dimensions, though a norm does not.
    if k.shape[-1] > weights.hidden and not statistics.sampled_queries.source.k_norm:
        unrotated = slice(2 * statistics.rotary_pairs, head_dim)
        k[:, unrotated, -1] -= k[:, unrotated] @ statistics.anchors[0]
    return replace(weights, q=(basis.mH @ mixing.mH @ basis).real @ weights.q, k=k), errors


def blend_keys(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int
) -> tuple[AttentionWeights, Tensor]:
    """As `share_keys`, with Q left as it is."""
    basis = rotary_basis(statistics.rotary_pairs, weights.head_dim, weights.k.device)
    problem, features = pose(weights, statistics, groups, basis)
    unmixed = torch.eye(weights.head_dim).to(basis).expand_as(problem.query_moment)
    sharing = problem.best_sharing(unmixed)
    k = (basis.mH @ sharing @ features).real.clone()
    return replace(weights, k=k), problem.logit_errors(sharing, unmixed).flatten()
