"""Read and write the `surgery` key of a bundled checkpoint's config: a shape for each layer. No torch."""

from collections.abc import Sequence
from typing import Any

from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape, ModelSizes
from surgery.modeling.shapes import FORMAT_VERSION, read_shape
from surgery.modeling.softmax_shape import STOCK_ENTRY


def read_layout(name: str, config: dict[str, Any], stock: Sequence[LayerShape]) -> tuple[LayerShape, ...]:
    """`stock` has each layer as the family's own keys describe it."""
    try:
        if (version := config["surgery"]["format_version"]) > FORMAT_VERSION:
            raise SurgeryError(
                f"{name} has checkpoint format {version}, and this version reads up to {FORMAT_VERSION}. "
                "Upgrade surgery."
            )
        stated = zip(map(read_shape, config["surgery"]["layers"]), stock, strict=True)
        return tuple((shape or own).with_window(own.sliding_window) for shape, own in stated)
    except (KeyError, TypeError, ValueError) as error:
        raise SurgeryError(
            f"{name}: the `surgery` key of config.json is damaged. Convert it again."
        ) from error


def layout_of(shapes: Sequence[LayerShape], model: ModelSizes, always: bool = False) -> dict[str, Any] | None:
    """None if the stock architecture holds these shapes."""
    entries = [shape.entry(model) for shape in shapes]
    if not always and all(entry == STOCK_ENTRY for entry in entries):
        return None
    return {"format_version": max(shape.format_in(model) for shape in shapes), "layers": entries}
