"""What turns a model's final hidden states into logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.model import Architecture
from surgery.checkpoint.reader import TensorReader


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None  # logits approach this, by a tanh

    @classmethod
    def of(cls, model: Any, architecture: Architecture) -> "Head":
        module = model.get_output_embeddings()
        with align_module_device(module):  # it may be offloaded
            head = cls._around(module.weight, module.bias, architecture)
        scaled = architecture.family.encoder_decoder and model.config.scale_decoder_outputs
        return replace(head, scale=architecture.hidden**-0.5) if scaled else head

    @classmethod
    def read(cls, reader: TensorReader) -> "Head":
        family = reader.architecture.family
        bias = reader.read(f"{family.head}.bias") if family.head_bias else None
        return cls._around(reader.read(reader.head_weight), bias, reader.architecture)

    @classmethod
    def _around(cls, weight: Tensor, bias: Tensor | None, architecture: Architecture) -> "Head":
        scale, cap = map(architecture.feature, ("logit_scale", "final_logit_softcapping"))
        return cls(weight, bias, (scale or 1.0) / (architecture.feature("logits_scaling") or 1.0), cap)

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
