"""The transform that makes each kind of layer."""

from typing import TYPE_CHECKING

from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.modeling.window_shape import WindowShape
from surgery.transforms.base import Transform
from surgery.transforms.group import Group
from surgery.transforms.latent import Latent
from surgery.transforms.linear import Linear
from surgery.transforms.window import Window

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement

TRANSFORMS: dict[type[LayerShape], Transform] = {
    SoftmaxShape: Group(),
    LatentShape: Latent(),
    LinearShape: Linear(),
    WindowShape: Window(),
}


def convert_attention(layer: "Layer", shape: LayerShape, method: str | None) -> "Replacement":
    from surgery.methods.layer import Replacement

    if not shape.convertible:
        return Replacement({})
    if shape == layer.model.shapes[layer.index] and isinstance(shape, SoftmaxShape):
        new = Replacement(layer.weights)  # the converted model may store them in another layout
    else:
        new = TRANSFORMS[type(shape)].apply(layer, shape, method)
    if not layer.cache:
        return new
    from surgery.methods.balancing import balanced  # pooling never waits for its imports

    return balanced(new, layer)
