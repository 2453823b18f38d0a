"""Fewer K/V heads: GQA and MQA."""

import math
from dataclasses import replace

from surgery.architecture.model import Architecture
from surgery.errors import SEE_INSPECT, SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.settings.convert import ConvertSettings


def valid_groups(model: Architecture) -> list[int]:
    common, most = math.gcd(*(s.cached_heads for s in model.shapes)), model.largest_shape.cached_heads
    return [groups for groups in range(1, most) if common % groups == 0] if model.all_softmax else []


def grouped_shapes(model: Architecture, groups: int) -> dict[int, LayerShape]:
    return dict(
        enumerate(map(replace(model.stock_shape, kv_heads=groups).with_window, model.sliding_windows))
    )


def groups_asked(model: Architecture, settings: ConvertSettings) -> int:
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
    return groups
