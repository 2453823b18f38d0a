"""A shape for each layer, given by --layers or left to the planner. No torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.common import markdown
from surgery.common.units import format_bytes
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.settings.base import flag_name
from surgery.settings.choices import Engine
from surgery.settings.convert import PLAN_KEYS, ConvertSettings
from surgery.settings.layer_specs import UNCHANGED, parse_plan
from surgery.transforms.base import Change, Room, Transform
from surgery.transforms.layers import require_convertible

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement

SWEPT_SHARES = 1 / 2, 1 / 4, 1 / 8


class Planned(Transform):
    size_keys = PLAN_KEYS

    def __init__(self, others: Sequence[Transform]) -> None:
        self.others = {each.word: each for each in others if each.word}

    def asked(self, settings: ConvertSettings) -> bool:
        return settings.has_budget or settings.layers is not None

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        if settings.cache_dtype and not settings.calibrates:
            raise SurgeryError(
                "--cache-dtype tunes a model for a rounded cache. Give --max-cache or --method fit."
            )
        if not self.asked(settings):
            return
        own = next(flag_name(key) for key in PLAN_KEYS if getattr(settings, key) is not None)
        for key, value in settings.shape_settings().items():
            if key not in (*PLAN_KEYS, "cache_dtype") and (key, value) != ("method", "fit"):
                raise SurgeryError(
                    f"{own} decides every layer's shape, so it does not go with {flag_name(key)}."
                )
        if model.bundled:
            raise SurgeryError(f"{model.name} is converted already. Give {own} its source.")

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        """With a budget, nothing is known until the planner has run."""
        entries = parse_plan(settings.layers or "")
        if (last := max(entries, default=0)) >= model.layers:
            raise SurgeryError(f"{model.name} has no layer {last}. In --layers, name 0-{model.layers - 1}.")
        require_convertible(model, [layer for layer, entry in entries.items() if entry != UNCHANGED])
        return Change(self.shapes(model, entries))

    def shapes(self, model: Architecture, entries: Mapping[int, str]) -> dict[int, LayerShape]:
        read = {entry: self.entry(model, entry)[1] for entry in set(entries.values()) - {UNCHANGED}}
        return {n: model.placed(read[entry], n) for n, entry in entries.items() if entry in read}

    def entry(self, model: Architecture, entry: str) -> tuple[Transform, LayerShape]:
        word, _, sizes = entry.partition(" ")
        if word not in self.others or (shape := self.others[word].read(model, sizes)) is None:
            forms = ", ".join([UNCHANGED, *(each.entry_form for each in self.others.values())])
            raise SurgeryError(f"--layers has {entry!r}, which is not a shape. Write one of: {forms}.")
        return self.others[word], shape

    def apply(self, layer: "Layer", shape: LayerShape, settings: ConvertSettings) -> "Replacement":
        owner, _ = self.entry(layer.model, parse_plan(str(settings.layers))[layer.index])
        return owner.apply(layer, shape, settings)

    def extra_flops(self, model: Architecture, shape: LayerShape) -> float:
        return sum(each.extra_flops(model, shape) for word, each in self.others.items() if word == shape.kind)

    def describe(self, settings: ConvertSettings) -> str:
        if settings.layers:
            return f"Its layers were given the shapes {markdown.code(settings.layers)}."
        return f"Each layer's shape was planned by measurement, for {_budget(settings)}."

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        return "planned" if settings.layers else re.sub(r"[^\w.]+", "-", self.label(settings)).strip("-")

    def label(self, settings: ConvertSettings) -> str:
        return "given plan" if settings.layers else f"plan {_budget(settings, brief=True)}"

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        return ({"max_cache": share} for share in SWEPT_SHARES)


def _budget(settings: ConvertSettings, brief: bool = False) -> str:
    if (size := settings.max_cache) is None:
        return f"KL {settings.max_kl:g}" if brief else f"a KL of at most {settings.max_kl:g}"
    amount = f"{100 * size:.3g}%" if size < 1 else format_bytes(size)
    return amount if brief else f"{amount} of {'the cache' if size < 1 else 'cache a sequence'}"
