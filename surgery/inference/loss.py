"""The distillation and next-token losses, a chunk of logits at a time.

Their gradient by the logits is the model's distribution minus the wanted one, so each chunk is
differentiated as soon as it is made, and no logits are kept for the backward pass or computed twice.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from surgery.inference.head import Head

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
    head: Head
    weights: Tensor | None = None  # [tokens]

    def compare(self, log_probabilities: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        # Either embedding may be padded. The teacher's spare rows are dropped, and the model's are unwanted.
        theirs = self.head.first(log_probabilities.shape[1]).log_probabilities(self.hidden[rows])
        wanted, shared = theirs.exp(), log_probabilities[:, : theirs.shape[1]]
        losses = theirs.sub_(shared).mul_(wanted).sum(dim=1)
        log_probabilities.exp_()
        shared.sub_(wanted)
        if self.weights is None:
            return losses.sum(), log_probabilities
        weights = self.weights[rows].to(losses)  # FSDP casts a forward pass's arguments to 16 bits
        return losses @ weights, log_probabilities.mul_(weights[:, None])


def summed_loss(hidden: Tensor, head: Head, goal: Goal, dtype: torch.dtype) -> Tensor:
    """Of [tokens, hidden] states, with products in `dtype`."""
    inputs = [hidden, head.weight, head.bias]
    if not torch.is_grad_enabled():
        inputs = [None if tensor is None else tensor.detach() for tensor in inputs]
    return _ChunkedLoss.apply(*inputs, head.to(dtype), goal)


def chunk_logits(device: torch.device) -> int:
    return CPU_CHUNK_LOGITS if device.type == "cpu" else DEVICE_CHUNK_LOGITS


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Any, head: Head, goal: Goal) -> Tensor:
        """`weight` and `bias` are the head's, as autograd knows them."""
        by_hidden = torch.empty_like(hidden) if context.needs_input_grad[0] else None
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if context.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if context.needs_input_grad[2] else None
        hidden = hidden.to(head.weight.dtype)
        total = torch.zeros((), device=hidden.device)
        step = max(1, chunk_logits(hidden.device) // len(weight))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = head.logits(hidden[rows])
            loss, by_logits = goal.compare(logits.log_softmax(dim=-1, dtype=torch.float32), rows)
            total += loss
            by_logits = head.through(by_logits, logits).to(hidden.dtype)
            if by_hidden is not None:
                by_hidden[rows] = by_logits @ head.weight
            if by_weight is not None:
                by_weight += by_logits.T @ hidden[rows]
            if by_bias is not None:
                by_bias += by_logits.sum(dim=0, dtype=torch.float32)
        context.save_for_backward(by_hidden, by_weight, by_bias)
        return total

    @staticmethod
    def backward(context: Any, by_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * by_total for saved in context.saved_tensors), None, None
