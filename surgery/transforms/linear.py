"""Linear attention in place of softmax, or with more value heads than it had."""

from math import prod
from typing import TYPE_CHECKING

from surgery.modeling.layer_shape import ModelSizes
from surgery.modeling.linear_shape import LinearShape
from surgery.transforms.base import Transform

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, StandIn

DESCENT_COST = 8  # in forward passes of the layer, for each epoch. Measured on CPUs


class Linear(Transform):
    def apply(self, layer: "Layer", shape: LinearShape, method: str | None) -> "Replacement":
        from surgery.methods.layer import Replacement
        from surgery.methods.linear.widening import widen

        if isinstance(narrower := layer.model.shapes[layer.index], LinearShape):
            return Replacement(widen(layer.tensors, narrower, shape, layer.generator))
        from surgery.methods.linear.fitting import fit_linear

        seen = layer.observed
        tensors, step = fit_linear(layer.weights, seen.examples, shape, seen.runtime, layer.generator)
        return Replacement(tensors, steps=[step])

    def stand_in(self, shape: LinearShape) -> "StandIn":
        from surgery.methods.linear.blurring import blurred_heads

        return lambda _: blurred_heads

    def extra_flops(self, model: ModelSizes, shape: LinearShape) -> float:
        from surgery.methods.linear.fitting import EPOCHS

        return DESCENT_COST * EPOCHS * 2 * sum(prod(spec.size) for spec in shape.tensors(model).values())
