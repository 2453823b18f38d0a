"""What turns a model's final hidden states into logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None  # logits approach this, by a tanh

    def to(self, *where: Any, **options: Any) -> "Head":
        """Detached."""
        weight = self.weight.detach().to(*where, **options)
        bias = None if self.bias is None else self.bias.detach().to(*where, **options)
        return replace(self, weight=weight, bias=bias)

    def first(self, tokens: int) -> "Head":
        """Over that many of the vocabulary, at most."""
        return replace(
            self, weight=self.weight[:tokens], bias=None if self.bias is None else self.bias[:tokens]
        )

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden.to(self.weight), self.weight, self.bias)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).log_softmax(dim=-1, dtype=torch.float32)

    def through(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """From the gradient by `logits`, which it overwrites, to that by the linear layer's output."""
        gradient = gradient if self.cap is None else gradient.mul_(1 - (logits / self.cap).square_())
        return gradient if self.scale == 1 else gradient.mul_(self.scale)
