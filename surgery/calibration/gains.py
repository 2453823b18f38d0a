"""A few thousand factors on each layer's fitted weights, which fold back into them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.model import Architecture
from surgery.checkpoint.qkv_layout import norm_shapes

# How far a factor moves for each unit of its parameter. One that acts on more of the model moves less.
QUERY_REACH, OUTPUT_REACH, NORM_REACH, STREAM_REACH, REFIT_REACH = 1.0, 1.0, 0.5, 0.3, 4.0
DECAY_REACH = 2.0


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
        block, attention = architecture.block_prefix(layer), architecture.attention_prefix(layer)
        hidden, linear = architecture.hidden, architecture.linear.get(layer)
        changed: dict[str, Tensor] = {}

        def given(name: str, among: Mapping[str, Tensor] = fitted) -> Tensor:
            return among[name].to(self._device, torch.float32)

        for norm in (family.attention_norm, *family.other_norms):
            if (name := f"{block}{norm}.weight") in fitted:
                changed[name] = self._scaled_norm(given(name), 1 + NORM_REACH * self._parameter(name, hidden))

        output = f"{attention}{architecture.output_module(layer)}.weight"
        if linear:
            heads = linear.output_heads, linear.value_dim
            if linear.gated:
                name = f"{attention}A_log"
                changed[name] = given(name) + DECAY_REACH * self._parameter(name, linear.states)
        else:
            heads = architecture.query_heads, architecture.head_dim
            query = attention + architecture.packing.qkv[0]
            for name in (attention + name for name in norm_shapes(architecture, "q")):
                changed[name] = given(name) * self._whole_and_each(name, QUERY_REACH, *fitted[name].shape)
            if not architecture.head_norms:  # which would undo a change in Q's own size
                width = heads[1] + (architecture.latent.rope_dim if architecture.latent else 0)
                sharpness = self._whole_and_each(query, QUERY_REACH, heads[0], width).flatten()
                for name in fitted.keys() & {f"{query}.weight", f"{query}.bias"}:
                    # Where K and V are fused with Q, their rows follow.
                    factors = F.pad(sharpness, (0, len(fitted[name]) - len(sharpness)), value=1)
                    changed[name] = _by_output(given(name), factors, transposed=False)
        changed[output] = given(output) * self._whole_and_each(output, OUTPUT_REACH, *heads).flatten()

        if family.mlp_output is None:
            return changed
        mlp = block + family.mlp_output
        strength = 1 + STREAM_REACH * self._parameter(mlp, hidden)
        further = REFIT_REACH * self._parameter(f"{mlp} refit", 1)
        for name in sorted(fitted.keys() & {f"{mlp}.weight", f"{mlp}.bias"}):
            refitted = given(name).lerp(given(name, source), -further)
            changed[name] = _by_output(refitted, strength, family.packing.transposed)
        return changed

    def final_norm(self, weight: Tensor) -> Tensor:
        factors = self._whole_and_each("final", STREAM_REACH, len(weight))
        return self._scaled_norm(weight.to(self._device, torch.float32), factors)

    def _scaled_norm(self, weight: Tensor, factors: Tensor) -> Tensor:
        offset = self._architecture.family.norm_gain_offset or 0.0
        return weight * factors + offset * (factors - 1)

    def _whole_and_each(self, name: str, reach: float, *shape: int) -> Tensor:
        """A factor for each vector as a whole, which few steps can find, and one for each of its elements."""
        return 1 + reach * (self._parameter(f"{name} whole", *shape[:-1], 1) + self._parameter(name, *shape))

    def _parameter(self, name: str, *shape: int) -> Tensor:
        if name not in self.parameters:
            self.parameters[name] = torch.zeros(shape, device=self._device, requires_grad=True)
        return self.parameters[name]


def _by_output(tensor: Tensor, factors: Tensor, transposed: bool) -> Tensor:
    return tensor * (factors if tensor.ndim == 1 or transposed else factors[:, None])
