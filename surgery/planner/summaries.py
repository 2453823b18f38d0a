"""The summaries of a search's windows: fitted on the source, and then tuned by the search's own gradients."""

import math
import os

import torch
from torch import Tensor

from surgery.modeling.summary import FittedSummary

BETAS = 0.7, 0.95
# A step, as the most that it moves a logit, or a value over that value's size.
LOGIT_RATE, VALUE_RATE, MAP_RATE = map(float, os.environ.get("RATES", "0.1,0.03,0.1").split(","))
TUNED = FittedSummary._fields[2:]


class Summaries:
    def __init__(self, fitted: dict[int, dict[int, FittedSummary]], sizes: dict[int, Tensor]) -> None:
        """By layer and window. `sizes` has each head's mean absolute query and output, [2, heads]."""
        self._fitted, self._sizes = fitted, sizes
        self._tuned: dict[int, FittedSummary] = {}
        self.moments: dict[str, Tensor] = {}  # Adam's, with the count of steps

    def serve(self, layer: int) -> bool:
        return layer in self._fitted

    def of(self, layer: int, window: int, readers: list[int] | None = None) -> FittedSummary:
        """The tuned one, or else the one that was fitted for the nearest window."""
        fitted = self._fitted[layer]
        summary = self._tuned.get(layer) or fitted[min(fitted, key=lambda size: abs(math.log(size / window)))]
        return summary if readers is None else FittedSummary(*(each[readers] for each in summary))

    def start_tuning(self, windows: dict[int, int]) -> None:
        self._tuned = {
            layer: FittedSummary(*(each.clone() for each in self.of(layer, window)))
            for layer, window in windows.items()
            if self.serve(layer)
        }
        for layer in self._tuned:
            for tensor in self.tuned(layer):
                tensor.requires_grad_()

    def tuned(self, layer: int) -> list[Tensor]:
        return [getattr(self._tuned[layer], name) for name in TUNED] if layer in self._tuned else []

    def step(self, share: float) -> None:
        """Adam, with a rate and a count of steps for each head, since a global head has no gradient."""
        for layer in self._tuned:
            for name, tensor, rate in zip(TUNED, self.tuned(layer), self._rates(layer), strict=True):
                gradient, tensor.grad = tensor.grad, None
                if gradient is None or not gradient.isfinite().all():
                    continue
                by_head, key = (-1, *[1] * (tensor.ndim - 1)), f"{layer} {name}"
                moved = gradient.reshape(len(gradient), -1).any(dim=1).float().view(by_head)
                mean, square, steps = self.moments.get(key, tensor.new_zeros(3, *tensor.shape))
                mean, square = (
                    mean.lerp(gradient, moved * (1 - BETAS[0])),
                    square.lerp(gradient.square(), moved * (1 - BETAS[1])),
                )
                self.moments[key] = torch.stack([mean, square, steps := steps + moved])
                mean, square = (
                    each / (1 - beta ** steps.clamp(min=1))
                    for each, beta in zip((mean, square), BETAS, strict=True)
                )
                tensor.detach().sub_(share * rate.view(by_head) * moved * mean / (square.sqrt() + 1e-20))

    def _rates(self, layer: int) -> list[Tensor]:
        (query, output), width = self._sizes[layer], self._tuned[layer].keys.shape[1]
        logit, key, value = (
            torch.full_like(query, LOGIT_RATE),
            LOGIT_RATE / (width * query),
            VALUE_RATE * output,
        )
        maps = MAP_RATE * output / (width * query), torch.full_like(query, MAP_RATE / width)
        return [key, value, logit, logit / 8, logit / 4, key, value, *maps]

    def state(self) -> dict[str, Tensor]:
        tensors = {
            f"{layer} {name} value": each
            for layer in self._tuned
            for name, each in zip(TUNED, self.tuned(layer), strict=True)
        }
        return tensors | self.moments

    def restore(self, saved: dict[str, Tensor]) -> None:
        for layer in self._tuned:
            for name, tensor in zip(TUNED, self.tuned(layer), strict=True):
                tensor.detach().copy_(saved[f"{layer} {name} value"])
                if (key := f"{layer} {name}") in saved:
                    self.moments[key] = saved[key].to(tensor.device)
