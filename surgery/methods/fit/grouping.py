"""Group the heads so that merging them loses least."""

import torch
from torch import Tensor

RESTARTS = 16


def merge_losses(covariances: Tensor) -> Tensor:
    """The energy lost when two heads must fit in one, for every pair.

    `covariances` is [heads, heads, head_dim, head_dim]: covariances, in a basis where energy is output error.
    """
    heads, _, head_dim, _ = covariances.shape
    losses = covariances.real.new_zeros(heads, heads)
    for head in range(heads - 1):
        pairs = torch.tensor([(head, other) for other in range(head + 1, heads)])
        joint = covariances[pairs[:, :, None], pairs[:, None]].transpose(2, 3).flatten(3).flatten(1, 2)
        losses[head, head + 1 :] = torch.linalg.eigvalsh(joint)[:, :head_dim].sum(dim=1)
    return losses + losses.T


def partition(losses: Tensor, groups: int) -> Tensor:
    """Equal groups with a small sum of pair losses, by best swaps from several starts. [groups, members]."""
    heads, generator = len(losses), torch.Generator().manual_seed(0)
    starts = [torch.randperm(heads, generator=generator) % groups for _ in range(RESTARTS)]
    ends = [_swap_until_settled(losses, labels) for labels in starts]
    best = min(ends, key=lambda labels: losses[labels[:, None] == labels].sum().item())
    return torch.tensor(sorted(best.argsort(stable=True).view(groups, -1).tolist()))


def _swap_until_settled(losses: Tensor, labels: Tensor) -> Tensor:
    while True:
        together = labels[:, None] == labels
        beside = losses @ together.to(losses)  # [i, j]: head i's loss against head j's whole group
        moving = beside - beside.diagonal()[:, None] - losses
        change = (moving + moving.T).masked_fill(together, 0)
        if not change.min() < -1e-9 * losses.abs().max():
            return labels
        first, second = divmod(int(change.argmin()), len(labels))
        labels[[first, second]] = labels[[second, first]]
