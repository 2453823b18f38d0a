"""The kinds of layer that a checkpoint can hold. No torch."""

from collections.abc import Sequence
from typing import Any

from .latent_shape import LatentShape
from .layer_shape import LayerShape, ModelSizes
from .linear_shape import LinearShape
from .softmax_shape import STOCK_ENTRY, SoftmaxShape
from .window_shape import FITTED_FORMAT, WindowShape

SHAPES: tuple[type[LayerShape], ...] = (SoftmaxShape, LinearShape, LatentShape, WindowShape)
FORMAT_VERSION = FITTED_FORMAT  # a checkpoint states the lowest that holds it


def layout_of(shapes: Sequence[LayerShape], model: ModelSizes) -> dict[str, Any]:
    """The `surgery` key of config.json."""
    entries = [shape.entry(model) for shape in shapes]
    return {"format_version": max(shape.format_in(model) for shape in shapes), "layers": entries}


def read_shape(entry: dict[str, Any]) -> LayerShape | None:
    """From a layer's entry in config.json. None for the family's own attention."""
    if entry == STOCK_ENTRY:
        return None
    fields = dict(entry)
    return {shape.kind: shape for shape in SHAPES}[fields.pop("kind")].from_entry(fields)
