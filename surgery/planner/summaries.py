"""The summaries of a search's windows: fitted on the source, and then tuned by the search's own gradients."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from surgery.modeling.summary import FittedSummary

# Only these move. The keys and maps have too many numbers for so few documents, and got worse when they did.
TUNED = "first_values", "logits", "values"
FIT_WORTH = float(
    os.environ.get("WORTH", 20)
)  # in documents: how much the fit counts beside what a step sees


class Summaries:
    def __init__(self, fitted: dict[int, dict[int, FittedSummary]]) -> None:
        """By layer and window."""
        self._fitted, self._tuned = fitted, dict[int, FittedSummary]()
        self.state: dict[str, Tensor] = {}  # the tuned tensors, and each one's summed curvature and its count

    def serve(self, layer: int) -> bool:
        return layer in self._fitted

    def of(self, layer: int, window: int, readers: list[int] | None = None) -> FittedSummary:
        """The tuned one, or else the one that was fitted for the nearest window."""
        fitted = self._fitted[layer]
        summary = self._tuned.get(layer) or fitted[min(fitted, key=lambda size: abs(math.log(size / window)))]
        return summary if readers is None else FittedSummary(*(each[readers] for each in summary))

    def start_tuning(self, windows: dict[int, int], saved: dict[str, Tensor]) -> None:
        for layer in filter(self.serve, windows):
            summary, own = self.of(layer, windows[layer]), {}
            for name in TUNED:
                key, fitted = f"{layer} {name}", getattr(summary, name)
                own[name] = self.state[key] = saved.get(key, fitted).to(fitted, copy=True).requires_grad_()
                self.state[f"{key} seen"] = saved.get(f"{key} seen", torch.zeros(2, len(fitted))).to(fitted)
            self._tuned[layer] = summary._replace(**own)

    def tuned(self, layer: int) -> list[Tensor]:
        return [getattr(self._tuned[layer], name) for name in TUNED] if layer in self._tuned else []

    def step(self, layer: int, gradients: Sequence[Tensor | None], samples: Sequence[Tensor | None]) -> None:
        """An online Newton step for each head, from the loss's gradients and the Fisher samples."""
        for name, tensor, gradient, sample in zip(TUNED, self.tuned(layer), gradients, samples, strict=False):
            if gradient is None or sample is None or not (gradient + sample).isfinite().all():
                continue
            seen, squares = (
                self.state[f"{layer} {name} seen"],
                sample.reshape(len(sample), -1).square().mean(dim=1),
            )
            seen += torch.stack([squares, (squares > 0).float()])
            own = seen[0] / seen[1].clamp(min=1)
            # One sample is noisy, so a head's curvature is never taken to be far below its layer's.
            curvature = (own + own.mean()) * (seen[1] + FIT_WORTH) + 1e-30
            tensor.detach().sub_(gradient / curvature.view(-1, *[1] * (tensor.ndim - 1)))
