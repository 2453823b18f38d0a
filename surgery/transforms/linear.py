"""Linear attention in place of some softmax layers. No torch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from math import prod
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.common import markdown
from surgery.errors import SurgeryError
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.base import flag_name
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import GROWING, parse_ratios
from surgery.settings.uptrain import UptrainSettings
from surgery.transforms.base import SEE_INSPECT, SWEEP_FACTORS, Change, Room, Transform
from surgery.transforms.layers import take_layers

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement
    from surgery.planner.rounds import StandIn

HEAD_KEYS = "mixer", "query_heads", "key_heads", "key_dim", "value_dim", "value_heads", "value_ratio"
DESCENT_COST = 8  # in forward passes of the layer, for each epoch. Measured on CPUs
DEFAULT_RATIO = Fraction(2)
GROWING_RATIOS = Fraction(1), Fraction(2), Fraction(4)  # for each third of the swapped layers


class Linear(Transform):
    size_keys, layers_key = ("linear_layers",), "linear_layers"
    word = entry_form = "linear"
    rough_stand_in = True

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        stray = [key for key in settings.shape_settings() if key in HEAD_KEYS]
        if stray and not self.asked(settings) and not linear_shapes(model):
            raise SurgeryError(
                f"{flag_name(stray[0])} describes linear layers, and {model.name} has none. "
                "Say which layers to swap, as in --linear-layers 50%."
            )

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        shape = _shape(model, settings)
        layers, by_measurement = take_layers(model, settings, "linear_layers", room)
        if len(layers) == model.layers and settings.groups is not None:
            raise SurgeryError(
                "With every layer linear, there are no K/V heads to group. Leave out --groups."
            )
        shapes = with_value_heads([shape] * len(layers), settings)
        return Change(
            dict(zip(layers, shapes, strict=True)),
            candidates=dict.fromkeys(room.free * by_measurement, shapes[0]),
        )

    def apply(self, layer: "Layer", shape: LinearShape, settings: ConvertSettings) -> "Replacement":
        from surgery.methods.layer import Replacement
        from surgery.methods.linear.fitting import fit_linear

        seen = layer.observed
        tensors, step = fit_linear(layer.weights, seen.examples, shape, seen.runtime, layer.generator)
        return Replacement(tensors, steps=[step])

    def stand_in(self, shape: LinearShape) -> "StandIn":
        from surgery.methods.linear.blurring import blurred_heads

        return lambda _: blurred_heads

    def extra_flops(self, model: Architecture, shape: LinearShape) -> float:
        from surgery.methods.linear.fitting import EPOCHS

        return DESCENT_COST * EPOCHS * 2 * sum(prod(spec.size) for spec in shape.tensors(model).values())

    def describe(self, settings: ConvertSettings) -> str:
        return f"Layers {markdown.code(str(settings.linear_layers))} were swapped to linear attention."

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        return f"linear{len(linear_shapes(converted))}"

    def label(self, settings: ConvertSettings) -> str:
        layers = str(settings.linear_layers)
        return f"linear {layers}" if len(layers) < 12 else f"linear {layers[:8]}..."

    def describe_layers(self, model: Architecture) -> Iterator[str]:
        shapes = linear_shapes(model)
        for shape in dict.fromkeys(shapes.values()):
            layers = ", ".join(str(layer) for layer in shapes if shapes[layer] == shape)
            yield (
                f"Linear layers {layers}: {shape.mixer}, {shape.query_heads} query and {shape.key_heads} key "
                f"heads of size {shape.key_dim}, {shape.value_heads} value heads of size {shape.value_dim}."
            )

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        for factor in (factor for factor in SWEEP_FACTORS if factor <= model.layers):
            regular = engine == "llama.cpp"
            yield {"linear_layers": layers_between(model, factor) if regular else f"{100 - 100 // factor}%"}

    def read(self, model: Architecture, sizes: str) -> LinearShape | None:
        defaults = ConvertSettings.build({})
        return None if sizes else with_value_heads([_shape(model, defaults)], defaults)[0]

    def options(self, model: Architecture, settings: ConvertSettings) -> Iterator[str]:
        yield "linear"


def linear_shapes(model: Architecture) -> dict[int, LinearShape]:
    return {layer: shape for layer, shape in enumerate(model.shapes) if isinstance(shape, LinearShape)}


def layers_between(model: Architecture, interval: int) -> str:
    """The --linear-layers that keeps softmax in every `interval`-th layer."""
    return ",".join(str(layer) for layer in range(model.layers) if (layer + 1) % interval)


def _shape(source: Architecture, settings: ConvertSettings) -> LinearShape:
    """With one value head for each key head."""
    if source.family.linear_module:
        raise SurgeryError(
            f"{source.name} has linear layers of its own, and needs the rest for recall. {SEE_INSPECT}"
        )
    heads = source.query_heads
    key_heads = settings.key_heads or heads
    _require_nested("--key-heads", key_heads, {f"{source.name}'s {heads} attention heads": heads})
    query_heads = settings.query_heads or key_heads
    beside = {f"{key_heads} key heads": key_heads, f"{source.name}'s {heads} attention heads": heads}
    _require_nested("--query-heads", query_heads, beside)
    return LinearShape(
        mixer=settings.mixer or "gated-delta",
        query_heads=query_heads,
        key_heads=key_heads,
        value_heads=key_heads,
        key_dim=settings.key_dim or source.head_dim,
        value_dim=settings.value_dim or source.head_dim,
        output_bias="o" in source.biases,
    )


def with_value_heads(shapes: list[LinearShape], settings: ConvertSettings) -> list[LinearShape]:
    result = []
    for shape, ratio in zip(shapes, _ratios(settings.value_ratio, len(shapes)), strict=True):
        count = settings.value_heads or ratio * shape.key_heads
        beside = {f"{shape.query_heads} query heads": shape.query_heads}
        beside = beside if shape.query_heads != shape.key_heads else {}
        _require_nested("--value-heads", count, {f"{shape.key_heads} key heads": shape.key_heads} | beside)
        result.append(replace(shape, value_heads=int(count)))
    return result


def _ratios(asked: str | None, layers: int) -> list[Fraction]:
    if asked == GROWING:
        return [
            GROWING_RATIOS[(2 * place + 1) * len(GROWING_RATIOS) // (2 * layers)] for place in range(layers)
        ]
    ratios = parse_ratios(asked) if asked else [DEFAULT_RATIO]
    if len(ratios) not in (1, layers):
        raise SurgeryError(
            f"--value-ratio has {len(ratios)} entries for {layers} linear layers. Give 1 or {layers}."
        )
    return ratios * (layers // len(ratios))


def _require_nested(flag: str, count: int | Fraction, others: dict[str, int]) -> None:
    """One head count must divide the other."""

    def nests(candidate: int | Fraction) -> bool:
        return all(candidate % other == 0 or other % candidate == 0 for other in others.values())

    if count % 1 or not nests(count):
        most = max(others.values())
        divisors = {each for low in range(1, math.isqrt(most) + 1) for each in (low, most // low)}
        valid = sorted(filter(nests, divisors | {most * factor for factor in (2, 3, 4)}))
        raise SurgeryError(
            f"{float(count):g} {flag.removeprefix('--').replace('-', ' ')} neither divide nor multiply "
            f"{' and '.join(others)}. Choose {flag} from {', '.join(map(str, valid))}..."
        )


def check_value_head_options(model: Architecture, settings: UptrainSettings) -> None:
    shapes = linear_shapes(model).values()
    for key in ("scale_value_lr", "value_dropout", "orthogonality"):
        if getattr(settings, key) and not shapes:
            raise SurgeryError(f"{flag_name(key)} acts on linear layers, and {model.name} has none.")
    if settings.orthogonality and all(shape.value_heads <= shape.key_heads for shape in shapes):
        raise SurgeryError(
            f"--orthogonality separates value heads that share a key head, and in {model.name} none do."
        )
    if settings.orthogonality and settings.train == "lora":
        raise SurgeryError("--orthogonality acts on V's own weights, which --train lora freezes. Drop one.")
