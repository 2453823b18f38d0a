"""Which layers become linear, and in what shape, as far as the config and the flags settle it. No torch."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.base import ConvertSettings
from surgery.settings.layer_specs import GROWING, parse_layers, parse_ratios

DEFAULT_RATIO = Fraction(2)
GROWING_RATIOS = Fraction(1), Fraction(2), Fraction(4)  # for each third of the swapped layers


@dataclass(frozen=True)
class LinearPlan:
    shapes: list[LinearShape]  # from the shallowest swapped layer to the deepest
    layers: list[int]
    by_measurement: bool  # if so, `layers` are evenly spaced stand-ins until it is made

    def placed(self, layers: list[int] | None = None) -> dict[int, LinearShape]:
        return dict(zip(sorted(layers or self.layers), self.shapes, strict=True))


def plan_swap(source: Architecture, settings: ConvertSettings) -> LinearPlan:
    assert settings.linear_layers is not None
    asked = parse_layers(settings.linear_layers)
    layers = _spread(source, asked) if isinstance(asked, Fraction) else _listed(source, asked)
    heads = source.query_heads
    key_heads = settings.key_heads or heads
    _require_nested("--key-heads", key_heads, {f"{source.name}'s {heads} attention heads": heads})
    query_heads = settings.query_heads or key_heads
    beside = {f"{key_heads} key heads": key_heads, f"{source.name}'s {heads} attention heads": heads}
    _require_nested("--query-heads", query_heads, beside)
    shape = LinearShape(
        mixer=settings.mixer or "gated-delta",
        query_heads=query_heads,
        key_heads=key_heads,
        value_heads=key_heads,
        key_dim=settings.key_dim or source.head_dim,
        value_dim=settings.value_dim or source.head_dim,
        output_bias="o" in source.biases,
    )
    by_measurement = isinstance(asked, Fraction) and len(layers) < source.layers
    return LinearPlan(_with_values([shape] * len(layers), settings), layers, by_measurement)


def plan_widening(source: Architecture, settings: ConvertSettings) -> LinearPlan:
    old = list(source.linear.values())
    new = _with_values(old, settings)
    for layer, before, after in zip(source.linear, old, new, strict=True):
        if after.value_heads % before.value_heads:
            valid = ", ".join(str(before.value_heads * factor) for factor in (2, 3, 4))
            raise SurgeryError(
                f"Layer {layer} of {source.name} has {before.value_heads} value heads, and widening can only "
                f"multiply them, not make {after.value_heads}. Ask for {valid}..."
            )
    if new == old:
        raise SurgeryError(f"{source.name} already has those value heads. Ask for a multiple of them.")
    return LinearPlan(new, list(source.linear), by_measurement=False)


def _spread(source: Architecture, share: Fraction) -> list[int]:
    count = math.floor(share * source.layers + Fraction(1, 2))
    if not count:
        raise SurgeryError(
            f"That share of {source.name}'s {source.layers} layers is none of them. "
            f"Give --linear-layers {math.ceil(100 / source.layers)}% or more."
        )
    return [(place + 1) * source.layers // count - 1 for place in range(count)]


def _listed(source: Architecture, ranges: list[range]) -> list[int]:
    if (last := max(span.stop for span in ranges) - 1) >= source.layers:
        raise SurgeryError(
            f"{source.name} has no layer {last}. Choose --linear-layers from 0-{source.layers - 1}."
        )
    return sorted({layer for span in ranges for layer in span})


def _with_values(shapes: list[LinearShape], settings: ConvertSettings) -> list[LinearShape]:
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
    """Each head of the scarcer kind must serve a whole number of the other."""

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
