"""Which layers a method takes: those that are named, or a share of them. No torch."""

import math
from collections.abc import Callable
from fractions import Fraction

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.settings.base import flag_name
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import parse_layers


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
    model: Architecture,
    settings: ConvertSettings,
    key: str,
    free: list[int],
    worth_converting: Callable[[int, int], int],
    ranked: bool,
) -> tuple[list[int], bool]:
    """The layers, and whether measurement chooses them. If `ranked`, `free` starts with the cheapest."""
    if not isinstance(share := parse_layers(getattr(settings, key)), Fraction):
        return sorted(set(named_layers(model, settings, key))), False
    count = math.floor(share * len(model.convertible_layers) + Fraction(1, 2))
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
    count = worth_converting(count, model.layers)
    spread = [free[(place + 1) * len(free) // count - 1] for place in range(count)]
    return sorted(free[:count] if ranked else spread), count < len(free)


def unnamed_layers(source: Architecture, settings: ConvertSettings) -> list[int]:
    owners: dict[int, str] = {}
    for key in (key for key in ("linear_layers", "window_layers") if getattr(settings, key)):
        for layer in named_layers(source, settings, key):
            if owners.setdefault(layer, key) != key:
                raise SurgeryError(
                    f"Layer {layer} is named twice, by {flag_name(owners[layer])} and by "
                    f"{flag_name(key)}. Keep one."
                )
    return [layer for layer in source.convertible_layers if layer not in owners]
