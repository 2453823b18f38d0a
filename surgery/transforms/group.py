"""Fewer K/V heads: GQA and MQA. No torch."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings
from surgery.transforms.base import SEE_INSPECT, SWEEP_FACTORS, Change, Room, Transform

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, RoughFits

MOST_OPTIONS = 3
HOW_HEADS_ARE_SHARED = {
    "mean": "averaged in runs of consecutive heads",
    "first": "cut to the first of each run of heads",
    "random": "drawn at random",
    "fit": "fitted to the source",
}


class Group(Transform):
    size_keys, encoder_decoders = ("groups", "keep", "method"), True
    word, entry_form = "heads", "heads G"

    def asked(self, settings: ConvertSettings) -> bool:
        return settings.groups is not None or settings.keep is not None

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        valid, groups = valid_groups(model), settings.groups
        heads, choices = model.largest_shape.cached_heads, ", ".join(map(str, valid))
        if heads == 1:
            raise SurgeryError(
                f"{model.name} already has 1 K/V head (MQA), so there are none left to share. {SEE_INSPECT}"
            )
        if settings.keep is not None:
            groups = max((count for count in valid if count <= settings.keep * heads), default=1)
        if groups is None:
            raise SurgeryError(f"Say how many K/V heads {model.name} should keep: --groups {choices}.")
        if groups not in valid:
            cause = f"has {heads} K/V heads, which cannot form {groups} equal groups"
            cause = f"already has {groups} K/V heads" if groups == heads else cause
            raise SurgeryError(f"{model.name} {cause}. Choose --groups from {choices}.")
        return Change(dict(enumerate(grouped(model, groups).shapes)), {"groups": groups})

    def apply(self, layer: "Layer", shape: SoftmaxShape, settings: ConvertSettings) -> "Replacement":
        from surgery.methods.layer import Replacement
        from surgery.methods.pooling import POOLING

        if pool := POOLING.get(str(settings.method)):
            return Replacement(pool(layer.weights.to("cpu"), shape.kv_heads, layer.generator))
        from surgery.methods.fit import fit_heads

        return Replacement(*fit_heads(*layer.for_solving(), shape.kv_heads))

    def describe(self, settings: ConvertSettings) -> str:
        return f"K/V heads were reduced to {settings.groups}, {HOW_HEADS_ARE_SHARED[str(settings.method)]}."

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        return "mqa" if settings.groups == 1 else f"gqa{settings.groups}"

    def label(self, settings: ConvertSettings) -> str:
        return f"{settings.method} {'MQA' if settings.groups == 1 else f'GQA-{settings.groups}'}"

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        methods = "mean", "first" if model.family.encoder_decoder else "fit"
        return ({"groups": groups, "method": method} for method in methods for groups in swept_groups(model))

    def read(self, model: Architecture, sizes: str) -> SoftmaxShape | None:
        if not re.fullmatch("[0-9]+", sizes):
            return None
        if int(sizes) not in (valid := valid_groups(model)):
            choices = f"Choose from {', '.join(map(str, valid))}." if valid else "It has none left to share."
            raise SurgeryError(f"{model.name} cannot keep {sizes} K/V heads. {choices}")
        return replace(model.stock_shape, kv_heads=int(sizes))

    def options(self, model: Architecture, settings: ConvertSettings) -> Iterator[str]:
        return (f"heads {groups}" for groups in valid_groups(model)[::-1][:MOST_OPTIONS])

    def rough_fits(self, layer: "Layer", first: SoftmaxShape) -> "RoughFits":
        from surgery.methods.fit import HeadFits

        return HeadFits(*layer.for_solving())


def all_softmax(model: Architecture) -> bool:
    return all(type(shape) is SoftmaxShape for shape in model.shapes if shape.convertible)


def valid_groups(model: Architecture) -> list[int]:
    common, most = math.gcd(*(s.cached_heads for s in model.shapes)), model.largest_shape.cached_heads
    return [groups for groups in range(1, most) if common % groups == 0] if all_softmax(model) else []


def swept_groups(model: Architecture) -> list[int]:
    valid, heads = valid_groups(model), model.largest_shape.cached_heads
    nearest = (max((g for g in valid if g * factor <= heads), default=1) for factor in SWEEP_FACTORS)
    return list(dict.fromkeys(nearest)) if valid else []


def grouped(model: Architecture, groups: int) -> Architecture:
    shape = replace(model.stock_shape, kv_heads=groups)
    return model.with_shapes(dict(enumerate(map(shape.with_window, model.sliding_windows))))
