"""What distillation adds to the converted layers' attention weights. Its state is kept like activations."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.inference.activations import Activations
from surgery.inference.rates import part_rates, relative_rate

BETAS = 0.6, 0.95
# Below this KL, the noise of one short sequence a step outweighs the signal, and undoes what the gains win.
LEAST_KL = 0.2


class Offsets:
    """Adam, with each tensor stepped as soon as its gradient is known, so no whole gradient is held."""

    def __init__(
        self, model: Architecture, layers: Iterable[int], activations: Activations, kl: float
    ) -> None:
        rates = part_rates(relative_rate(kl, model.hidden, distils=True), kl)
        self._rates = {
            name: rates[spec.part]
            for layer in layers
            for name, spec in model.attention_tensors(layer).items()
            if spec.part and not spec.logarithmic and kl >= LEAST_KL
        }
        self._activations, self._steps = activations, Counter[str]()
        self.share = 1.0  # of the offsets that is added

    @property
    def move(self) -> bool:
        return bool(self._rates)

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._rates]

    def added(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of `tensors` that have moved, in fp32."""
        offsets = {name: self._activations[name, 0] for name in tensors if self._steps[name]}
        return {
            name: tensors[name].to(offset).add(offset, alpha=self.share) for name, offset in offsets.items()
        }

    def step(self, name: str, weight: Tensor, gradient: Tensor, share_of_peak: float) -> None:
        if not (gradient := gradient.float()).isfinite().all():
            return
        zeros = [torch.zeros_like(gradient)] * 3
        offset, first, second = (
            [self._activations[name, part] for part in range(3)] if self._steps[name] else zeros
        )
        self._steps[name] += 1
        first, second = first.lerp(gradient, 1 - BETAS[0]), second.lerp(gradient.square(), 1 - BETAS[1])
        unbias = [1 - beta ** self._steps[name] for beta in BETAS]
        rate = share_of_peak * self._rates[name] * weight.float().square().mean().sqrt().item() / unbias[0]
        offset = offset.addcdiv(first, (second / unbias[1]).sqrt_().add_(1e-12), value=-rate)
        for part, tensor in enumerate((offset, first, second)):
            self._activations[name, part] = tensor
