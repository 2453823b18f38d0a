"""Fewer K/V heads: GQA and MQA."""

from typing import TYPE_CHECKING

from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.transforms.base import Transform

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement


class Group(Transform):
    def apply(self, layer: "Layer", shape: SoftmaxShape, method: str | None) -> "Replacement":
        from surgery.methods.layer import Replacement
        from surgery.methods.pooling import POOLING

        if pool := POOLING.get(str(method)):
            return Replacement(pool(layer.weights.to("cpu"), shape.kv_heads, layer.generator))
        from surgery.methods.fit import fit_heads

        return Replacement(*fit_heads(*layer.for_solving, shape.kv_heads))
