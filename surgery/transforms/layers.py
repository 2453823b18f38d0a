"""Which layers a transform takes: those that are named, or a share of them. No torch."""

import math
from fractions import Fraction

from surgery.architecture.allocation import vllm_padded
from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.settings.base import flag_name
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import parse_layers
from surgery.transforms.base import Room


def named_layers(model: Architecture, settings: ConvertSettings, key: str) -> list[int]:
    """With any repeats. Empty for a share."""
    if isinstance(ranges := parse_layers(getattr(settings, key)), Fraction):
        return []
    if (last := max(span.stop for span in ranges) - 1) >= model.layers:
        raise SurgeryError(
            f"{model.name} has no layer {last}. Choose {flag_name(key)} from 0-{model.layers - 1}."
        )
    return require_convertible(model, [layer for span in ranges for layer in span])


def require_convertible(model: Architecture, layers: list[int]) -> list[int]:
    if native := sorted(set(layers) - set(model.convertible_layers)):
        others = ", ".join(map(str, model.convertible_layers))
        raise SurgeryError(f"Layer {native[0]} of {model.name} is linear already. Choose from {others}.")
    return layers


def take_layers(
    model: Architecture, settings: ConvertSettings, key: str, room: Room
) -> tuple[list[int], bool]:
    """The layers, and whether they are to be chosen by measurement."""
    if not isinstance(share := parse_layers(getattr(settings, key)), Fraction):
        return sorted(set(named_layers(model, settings, key))), False
    count, free = math.floor(share * len(model.convertible_layers) + Fraction(1, 2)), room.free
    if not count:
        raise SurgeryError(
            f"That share of {model.name}'s {model.layers} layers is none of them. "
            f"Give {flag_name(key)} {math.ceil(100 / len(model.convertible_layers))}% or more."
        )
    if count > len(free):
        raise SurgeryError(
            f"{flag_name(key)} asks for {count} of {model.name}'s {model.layers} layers, and only "
            f"{len(free)} are neither converted otherwise nor windowed as tightly already. Lower that share."
        )
    if settings.engine == "vllm":
        count = _unpadded(model, count)
    spread = [free[(place + 1) * len(free) // count - 1] for place in range(count)]
    return sorted(free[:count] if room.ranked else spread), count < len(free)


def _unpadded(model: Architecture, count: int) -> int:
    """The fewest layers to convert that leave vLLM with no more full ones, padding included."""
    return min(range(1, count + 1), key=lambda each: (vllm_padded([model.layers - each, each])[0], each))
