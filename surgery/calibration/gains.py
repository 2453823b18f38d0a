"""Gains: a few thousand trainable factors on each layer's fitted weights, folded in when they are saved."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.model import Architecture
from surgery.modeling.layer_shape import Gain

# How far a factor moves for each unit of its parameter. One that acts on more of the model moves less.
ATTENTION_SCALE, OFFSET_SCALE, NORM_SCALE, STREAM_SCALE, REFIT_SCALE = 1.0, 2.0, 0.5, 0.3, 4.0


class Gains:
    """Every parameter starts at 0, which changes nothing. Results are fp32 and differentiable."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture, self._device = architecture, device
        self.parameters: dict[str, Tensor] = {}

    def block(
        self, layer: int, fitted: Mapping[str, Tensor], source: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Those of a block's tensors that change. `source` has the MLP's output from before its refit."""
        architecture, family = self._architecture, self._architecture.family
        block, hidden = architecture.block_prefix(layer), architecture.hidden
        changed: dict[str, Tensor] = {}

        def given(name: str, among: Mapping[str, Tensor] = fitted) -> Tensor:
            return among[name].to(self._device, torch.float32)

        for norm in (family.attention_norm, *family.other_norms):
            if (name := f"{block}{norm}.weight") in fitted:
                changed[name] = self._scaled_norm(given(name), 1 + NORM_SCALE * self._parameter(name, hidden))

        factors_of = cache(self._attention_factors)
        for name, spec in architecture.attention_tensors(layer).items():
            if gain := spec.gain:
                # A bias shares its weight's.
                owner = name.rpartition(".")[0] if gain.along == "rows" else name
                changed[name] = _with_factors(given(name), factors_of(owner, gain), gain)

        if family.mlp_output is None:
            return changed
        mlp = block + family.mlp_output
        strength = 1 + STREAM_SCALE * self._parameter(mlp, hidden)
        further = REFIT_SCALE * self._parameter(f"{mlp} refit", 1)
        for name in sorted(fitted.keys() & {f"{mlp}.weight", f"{mlp}.bias"}):
            refitted = given(name).lerp(given(name, source), -further)
            changed[name] = _by_output(refitted, strength, family.packing.transposed)
        return changed

    def final_norm(self, weight: Tensor) -> Tensor:
        factors = self._whole_and_each("final", STREAM_SCALE, len(weight))
        return self._scaled_norm(weight.to(self._device, torch.float32), factors)

    def _attention_factors(self, name: str, gain: Gain) -> Tensor:
        if gain.along == "offset":
            return OFFSET_SCALE * self._parameter(name, *gain.size)
        return self._whole_and_each(name, ATTENTION_SCALE, *gain.size)

    def _scaled_norm(self, weight: Tensor, factors: Tensor) -> Tensor:
        offset = self._architecture.family.norm_gain_offset or 0.0
        return weight * factors + offset * (factors - 1)

    def _whole_and_each(self, name: str, scale: float, *shape: int) -> Tensor:
        """One factor for each vector, which is learnt in few steps, and one for each of its elements."""
        return 1 + scale * (self._parameter(f"{name} whole", *shape[:-1], 1) + self._parameter(name, *shape))

    def _parameter(self, name: str, *shape: int) -> Tensor:
        if name not in self.parameters:
            self.parameters[name] = torch.zeros(shape, device=self._device, requires_grad=True)
        return self.parameters[name]


def _by_output(tensor: Tensor, factors: Tensor, transposed: bool) -> Tensor:
    return tensor * (factors if tensor.ndim == 1 or transposed else factors[:, None])


def _with_factors(tensor: Tensor, factors: Tensor, gain: Gain) -> Tensor:
    if gain.along == "offset":
        return tensor + factors
    if gain.along == "rows":  # where K and V are fused with Q, their rows follow, and keep their size
        return _by_output(
            tensor, F.pad(factors.flatten(), (0, len(tensor) - factors.numel()), value=1), False
        )
    if gain.stored_less:
        return tensor * factors + gain.stored_less * (factors - 1)
    return tensor * (factors.flatten() if gain.along == "columns" else factors)
