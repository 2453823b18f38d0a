"""Both objectives, a chunk of logits at a time.

Their gradient by the logits is the model's distribution minus the wanted one, so each chunk is
differentiated as soon as it is made, and no logits are kept for the backward pass or computed twice.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

# A CPU is quickest while a chunk stays near its caches; a GPU needs large products to be busy.
CPU_CHUNK_LOGITS, DEVICE_CHUNK_LOGITS = 2**23, 2**26


class Goal(Protocol):
    def compare(self, log_probabilities: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """The summed loss of these rows, and its gradient by their logits. May overwrite its argument."""


@dataclass(frozen=True)
class NextTokens:
    tokens: Tensor

    def compare(self, log_probabilities: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        wanted = self.tokens[rows, None]
        loss = -log_probabilities.gather(1, wanted).sum()
        return loss, log_probabilities.exp_().scatter_add_(1, wanted, -torch.ones_like(wanted).float())


@dataclass(frozen=True)
class TeacherLogits:
    """The loss is KL(teacher || model)."""

    hidden: Tensor  # [tokens, the teacher's hidden], after its final norm
    head: Tensor

    def compare(self, log_probabilities: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        theirs = _log_probabilities(self.hidden[rows].to(self.head.dtype), self.head)
        wanted = theirs.exp()
        loss = theirs.sub_(log_probabilities).mul_(wanted).sum()
        return loss, log_probabilities.exp_().sub_(wanted)


def summed_loss(hidden: Tensor, head: Tensor, goal: Goal, dtype: torch.dtype) -> Tensor:
    """Of [tokens, hidden] states read through a [vocabulary, hidden] head, with products in `dtype`."""
    if not torch.is_grad_enabled():
        hidden, head = hidden.detach(), head.detach()
    return _ChunkedLoss.apply(hidden, head, goal, dtype)


def chunk_logits(device: torch.device) -> int:
    return CPU_CHUNK_LOGITS if device.type == "cpu" else DEVICE_CHUNK_LOGITS


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, head: Tensor, goal: Goal, dtype: torch.dtype) -> Tensor:
        by_hidden = torch.empty_like(hidden) if context.needs_input_grad[0] else None
        by_head = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        hidden, head = hidden.to(dtype), head.to(dtype)
        total, step = torch.zeros((), device=hidden.device), max(1, chunk_logits(head.device) // len(head))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            loss, by_logits = goal.compare(_log_probabilities(hidden[rows], head), rows)
            total += loss
            by_logits = by_logits.to(dtype)
            if by_hidden is not None:
                by_hidden[rows] = by_logits @ head
            if by_head is not None:
                by_head += by_logits.T @ hidden[rows]
        context.save_for_backward(by_hidden, by_head)
        return total

    @staticmethod
    def backward(context: Any, by_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * by_total for saved in context.saved_tensors), None, None


def _log_probabilities(hidden: Tensor, head: Tensor) -> Tensor:
    return (hidden @ head.T).log_softmax(dim=-1, dtype=torch.float32)
