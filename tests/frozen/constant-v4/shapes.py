"""The kinds of layer that a checkpoint can hold. No torch."""

from typing import Any

from .latent_shape import LatentShape
from .layer_shape import LayerShape
from .linear_shape import LinearShape
from .softmax_shape import STOCK_ENTRY, SoftmaxShape
from .window_shape import WindowShape

SHAPES: tuple[type[LayerShape], ...] = (SoftmaxShape, LinearShape, LatentShape, WindowShape)
FORMAT_VERSION = max(shape.first_format for shape in SHAPES)  # a checkpoint states the lowest that holds it


def read_shape(entry: dict[str, Any]) -> LayerShape | None:
    """From a layer's entry in config.json. None for the family's own attention."""
    if entry == STOCK_ENTRY:
        return None
    fields = dict(entry)
    return {shape.kind: shape for shape in SHAPES}[fields.pop("kind")].from_entry(fields)
