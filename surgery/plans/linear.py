"""The shapes of linear attention, and their widening."""

import math
from dataclasses import replace
from fractions import Fraction

from surgery.architecture.model import Architecture
from surgery.errors import SEE_INSPECT, SurgeryError
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.base import flag_name
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import GROWING, parse_ratios
from surgery.settings.uptrain import UptrainSettings

DEFAULT_RATIO = Fraction(2)
GROWING_RATIOS = Fraction(1), Fraction(2), Fraction(4)  # for each third of the swapped layers


def linear_shape(source: Architecture, settings: ConvertSettings) -> LinearShape:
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


def widened_shapes(model: Architecture, settings: ConvertSettings) -> dict[int, LinearShape]:
    old = model.layers_of(LinearShape)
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
    return new


def check_value_head_options(model: Architecture, settings: UptrainSettings) -> None:
    shapes = model.layers_of(LinearShape).values()
    for key in ("scale_value_lr", "value_dropout", "orthogonality"):
        if getattr(settings, key) and not shapes:
            raise SurgeryError(f"{flag_name(key)} acts on linear layers, and {model.name} has none.")
    if settings.orthogonality and all(shape.value_heads <= shape.key_heads for shape in shapes):
        raise SurgeryError(
            f"--orthogonality separates value heads that share a key head, and in {model.name} none do."
        )
    if settings.orthogonality and settings.train == "lora":
        raise SurgeryError("--orthogonality acts on V's own weights, which --train lora freezes. Drop one.")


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
