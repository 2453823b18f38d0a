"""Small batched matrix functions that stay finite on singular input."""

import torch
from torch import Tensor


def regularised(matrices: Tensor, share: float) -> Tensor:
    """Add `share` of each Hermitian matrix's diagonal, and a small floor for the zeros on it."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1).real
    floor = 1e-6 * diagonal.mean(dim=-1, keepdim=True) + 1e-40
    return matrices + torch.diag_embed(share * (diagonal + floor))


def power(matrices: Tensor, exponent: float) -> Tensor:
    """Of Hermitian positive semi-definite matrices."""
    values, vectors = torch.linalg.eigh(matrices)
    values = values.maximum(1e-10 * values[..., -1:] + 1e-60)
    return (vectors * values[..., None, :] ** exponent) @ vectors.mH


def head_covariances(heads: Tensor, covariance: Tensor) -> Tensor:
    """From [heads, head_dim, inputs] weights: every pair's covariance, [heads, heads, head_dim, head_dim]."""
    rows = heads.flatten(0, 1)
    return (rows @ covariance @ rows.T).view(*heads.shape[:2], *heads.shape[:2]).transpose(1, 2)


def row_scale(heads: Tensor, hidden: int) -> Tensor:
    """The RMS of each row's weights, biases apart: [..., rows, 1]."""
    return heads[..., :hidden].abs().square().mean(dim=-1, keepdim=True).sqrt() + 1e-30


def solve_sandwiches(left: Tensor, right: Tensor, target: Tensor, start: Tensor, steps: int = 3) -> Tensor:
    """Towards the S with Σᵢ leftᵢ S rightᵢ = target, by conjugate gradients. i is the second dimension."""
    size = right.diagonal(dim1=-2, dim2=-1).sum(dim=-1)[..., None, None]
    # The preconditioner is exact when the rights differ only in size.
    before, after = (
        torch.linalg.inv(regularised(t, 1e-6)) for t in ((left * size).sum(1), (right / size).mean(1))
    )

    def apply(matrix: Tensor) -> Tensor:
        return (left @ matrix[:, None] @ right).sum(dim=1)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(dim=(1, 2), keepdim=True)

    solution, residual = start, target - apply(start)
    direction, previous = torch.zeros_like(start), torch.ones_like(size[:, 0])
    for _ in range(steps):
        preconditioned = before @ residual @ after
        progress = dot(residual, preconditioned)
        direction, previous = preconditioned + progress / previous * direction, progress + 1e-100
        applied = apply(direction)
        length = progress / (dot(direction, applied) + 1e-100)
        solution, residual = solution + length * direction, residual - length * applied
    return solution
