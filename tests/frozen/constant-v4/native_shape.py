"""The shape of a layer that is linear in the source already. No conversion changes it. No torch."""

from dataclasses import dataclass
from typing import Any

from .family import Family
from .layer_shape import LayerShape, ModelSizes, TensorSpec
from .softmax_shape import STOCK_ENTRY


@dataclass(frozen=True)
class NativeLinearShape(LayerShape):
    kind, first_format, recurrent, convertible = "linear", 1, True, False

    matrix_numbers: int  # in float32
    convolution_numbers: int

    def state_bytes(self, itemsize: int) -> int:
        return 4 * self.matrix_numbers + itemsize * self.convolution_numbers

    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        return {}

    def output_module(self, model: ModelSizes) -> str:
        return "out_proj"

    def entry(self, model: ModelSizes) -> dict[str, Any]:
        return dict(STOCK_ENTRY)

    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        return stock
