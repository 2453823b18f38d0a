"""Streamed, weighted ridge regression: the correction to a projection that best cancels an error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

GRAM_ROWS = 1024


@dataclass(frozen=True)
class Correction:
    weight: Tensor  # [outputs, features]
    bias: Tensor  # [outputs]
    damping: float

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.to(features.dtype)) + self.bias


class Regression:
    """Fits residual ≈ features @ weight.T + bias. Damping is towards no correction."""

    def __init__(self, features: int, outputs: int, device: torch.device, dtype: torch.dtype) -> None:
        # Sums of squares overflow fp16.
        self._dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self._gram = torch.zeros(features, features, device=device)  # only its lower triangle is filled
        self._cross = torch.zeros(features, outputs, device=device)
        self._feature_sum = torch.zeros(features, device=device)
        self._residual_sum = torch.zeros(outputs, device=device)
        self._mass = torch.zeros((), device=device)
        self._origin: Tensor | None = None

    def add(self, features: Tensor, residual: Tensor, scale: Tensor) -> None:
        """[tokens, features], [tokens, outputs], and the [tokens] factors by which their errors count."""
        if self._origin is None:
            # In bf16 the variance would be lost beside a large mean, so sums are taken about a rough mean.
            self._origin = scale.square() @ features.float() / scale.square().sum()
        features, residual = (features - self._origin).mul_(scale[:, None]), residual * scale[:, None]
        self._feature_sum += scale @ features
        self._residual_sum += scale @ residual
        self._mass += scale @ scale
        columns = features.to(self._dtype).T.contiguous()
        self._cross += columns @ residual.to(self._dtype)
        for start in range(0, len(columns), GRAM_ROWS):
            end = start + GRAM_ROWS
            self._gram[start:end, :end] += columns[start:end] @ columns[:end].T

    def solve(self, dampings: Iterable[float], with_bias: bool) -> Iterator[Correction]:
        """One for each damping. Overwrites the sums, which are too large to copy."""
        assert self._origin is not None
        gram, cross, mass = self._gram, self._cross, self._mass
        offset, residual_mean = self._feature_sum / mass, self._residual_sum / mass
        feature_mean = self._origin + offset
        gram.addr_(-self._feature_sum, offset)
        cross.addr_(-self._feature_sum, residual_mean)
        # The median keeps features that the text hardly ever excites from getting huge weights.
        variance = gram.diagonal().clamp(min=0)
        penalty = (variance + variance.median()) / 2
        if not with_bias:
            gram.addr_(mass * feature_mean, feature_mean)
            cross.addr_(mass * feature_mean, residual_mean)
        undamped = gram.diagonal().clone()
        for damping in dampings:
            gram.diagonal().copy_(undamped + damping * penalty)
            weight = _solve_or_zero(gram, cross)
            bias = residual_mean - feature_mean @ weight if with_bias else torch.zeros_like(residual_mean)
            yield Correction(weight.T, bias, damping)


def _solve_or_zero(gram: Tensor, cross: Tensor) -> Tensor:
    where = torch.device("cpu") if gram.is_mps else gram.device  # torch 2.11 has no cholesky_solve there
    factor, failed = torch.linalg.cholesky_ex(gram.to(where))
    return torch.zeros_like(cross) if failed else torch.cholesky_solve(cross.to(where), factor).to(cross)


def error_scale(ours: Tensor, theirs: Tensor) -> Tensor:
    """1 / RMS for each token, since the next norm divides by it.

    The larger of the two counts. Otherwise a token that has wrongly become a sink would outweigh all others.
    """
    lengths = torch.maximum(*(torch.linalg.vector_norm(t, dim=-1) for t in (ours, theirs)))
    return ours.shape[-1] ** 0.5 / lengths.clamp(min=1e-6)


def rms(squared_errors: Tensor) -> float:
    return squared_errors.mean().sqrt().item()
