"""More value heads in a model's linear layers, with the same logits. No torch."""

from typing import TYPE_CHECKING

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.convert import WIDENING_KEYS, ConvertSettings
from surgery.transforms.base import Change, Room, Transform
from surgery.transforms.linear import linear_shapes, with_value_heads

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement


class Widen(Transform):
    size_keys = WIDENING_KEYS

    def asked(self, settings: ConvertSettings) -> bool:
        return settings.widens

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        if linear_shapes(model) and not (
            settings.widens and settings.shape_settings().keys() <= set(WIDENING_KEYS)
        ):
            raise SurgeryError(
                f"{model.name} already has linear layers, so it can only be widened, with --value-heads or "
                "--value-ratio alone. For any other change, convert its source again."
            )

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        old = linear_shapes(model)
        new = dict(zip(old, with_value_heads(list(old.values()), settings), strict=True))
        for layer, before in old.items():
            if new[layer].value_heads % before.value_heads:
                valid = ", ".join(str(before.value_heads * factor) for factor in (2, 3, 4))
                raise SurgeryError(
                    f"Layer {layer} of {model.name} has {before.value_heads} value heads, and widening can "
                    f"only multiply them, not make {new[layer].value_heads}. Ask for {valid}..."
                )
        if new == old:
            raise SurgeryError(f"{model.name} already has those value heads. Ask for a multiple of them.")
        return Change(new)

    def apply(self, layer: "Layer", shape: LinearShape, settings: ConvertSettings) -> "Replacement":
        from surgery.methods.layer import Replacement
        from surgery.methods.linear.widening import widen

        return Replacement(
            widen(layer.tensors, linear_shapes(layer.model)[layer.index], shape, layer.generator)
        )

    def describe(self, settings: ConvertSettings) -> str:
        return "Its linear layers were given more value heads."

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        return "widened"
