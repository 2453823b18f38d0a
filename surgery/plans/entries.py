"""Read the entries of --layers, such as `window 256` and `latent 96+32`, as shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import FITTED, SINKS, WindowShape
from surgery.plans.heads import valid_groups
from surgery.plans.latent import latent_shape
from surgery.plans.layers import require_convertible
from surgery.plans.linear import linear_shape, with_value_heads
from surgery.plans.window import window_shape
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import UNCHANGED, parse_plan

FORMS = UNCHANGED, "heads G", "latent R[+r] [normed]", "linear", "window W [SINK] [heads G] [global H,...]"


def given_plan(model: Architecture, text: str) -> dict[int, LayerShape]:
    """From --layers."""
    entries = parse_plan(text)
    if (last := max(entries, default=0)) >= model.layers:
        raise SurgeryError(f"{model.name} has no layer {last}. In --layers, name 0-{model.layers - 1}.")
    require_convertible(model, [layer for layer, entry in entries.items() if entry != UNCHANGED])
    shapes = read_plan(model, entries)
    for layer, shape in shapes.items():
        if (own := model.sliding_windows[layer]) and (shape.sliding_window or 0) > own:
            raise SurgeryError(
                f"Layer {layer} of {model.name} has a window of {own:,} already, which --layers cannot widen."
            )
    return shapes


def read_plan(model: Architecture, entries: Mapping[int, str]) -> dict[int, LayerShape]:
    """The shapes of the layers that change."""
    changed = [layer for layer, entry in entries.items() if entry != UNCHANGED]
    shapes = {entry: read_entry(model, entry) for entry in {entries[layer] for layer in changed}}
    return {layer: model.placed(shapes[entries[layer]], layer) for layer in changed}


def read_entry(model: Architecture, entry: str) -> LayerShape:
    if found := re.fullmatch("heads ([0-9]+)", entry):
        return replace(model.stock_shape, kv_heads=_heads(model, found[1]))
    if found := re.fullmatch(r"latent ([1-9][0-9]*)(?: ?\+ ?([0-9]+))?( normed)?", entry):
        return latent_shape(model, int(found[1]), int(found[2]) if found[2] else None, bool(found[3]))
    if entry == "linear":
        defaults = ConvertSettings.build({})
        return with_value_heads([linear_shape(model, defaults)], defaults)[0]
    sizes = "(?: heads ([0-9]+))?(?: global ([0-9]+(?:, ?[0-9]+)*))?"
    pattern = f"window ([1-9][0-9]*)(?: ({'|'.join(SINKS)}))?{sizes}"
    if found := re.fullmatch(pattern, entry):
        heads = _heads(model, found[3]) if found[3] else model.stock_shape.kv_heads
        shape = window_shape(model, heads, int(found[1]), found[2] or (FITTED if found[4] else "first"))
        return _with_global(model, shape, found[4]) if found[4] else shape
    raise SurgeryError(f"--layers has {entry!r}, which is not a shape. Write one of: {', '.join(FORMS)}.")


def write_entry(shape: WindowShape) -> str:
    """Of a layer that keeps the source's K/V heads."""
    kept = f" global {','.join(map(str, shape.global_heads))}" if shape.global_heads else ""
    return f"window {shape.window} {shape.sink}{kept}"


def _with_global(model: Architecture, shape: WindowShape, listed: str) -> WindowShape:
    heads = sorted(set(map(int, listed.split(","))))
    if shape.sink != FITTED or shape.kv_heads != model.stock_shape.kv_heads:
        raise SurgeryError(f"Global heads go only with the sink {FITTED} and the source's own K/V heads.")
    if heads[-1] >= shape.kv_heads or len(heads) == shape.kv_heads:
        raise SurgeryError(
            f"{model.name} has K/V heads 0-{shape.kv_heads - 1}, so `global {listed}` names one that it "
            "lacks, or leaves none for the window."
        )
    return replace(shape, global_heads=tuple(heads))


def _heads(model: Architecture, count: str) -> int:
    if int(count) not in (valid := valid_groups(model)):
        choices = f"Choose from {', '.join(map(str, valid))}." if valid else "It has none left to share."
        raise SurgeryError(f"{model.name} cannot keep {count} K/V heads. {choices}")
    return int(count)
