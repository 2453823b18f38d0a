"""A sliding window with an attention sink, in some softmax layers. No torch."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.architecture.vllm_backend import WINDOW_FAMILIES
from surgery.common import markdown
from surgery.errors import SurgeryError
from surgery.modeling.softmax_shape import SINK_LOGITS
from surgery.modeling.window_shape import WindowShape
from surgery.settings.choices import Engine
from surgery.settings.convert import DEFAULT_WINDOW, SUMMARISED_SINKS, ConvertSettings
from surgery.text.spec import context_of
from surgery.transforms.base import Change, Room, Transform
from surgery.transforms.group import Group
from surgery.transforms.layers import named_layers, take_layers

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement
    from surgery.planner.rounds import StandIn

FIRST_TOKENS = 4  # as in StreamingLLM
LOGIT_FAMILIES = "Llama", "Mistral", "Ministral", "Qwen2"  # whose sink logits a stock architecture holds
SINK_WORDS = {
    "first": f"the first {FIRST_TOKENS} tokens",
    "constant": "a constant first token",
    "logit": "a sink logit for each head",
    "none": "no sink",
}


class Window(Transform):
    size_keys, layers_key = ("window_layers", "window", "sink"), "window_layers"
    word, entry_form = "window", "window W [SINK] [heads G]"

    def asked(self, settings: ConvertSettings) -> bool:
        return settings.window_layers is not None or settings.sink is not None

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        given = settings.shape_settings().keys() - {"method"}
        if own := window_shapes(model):
            summarised = all(shape.sink in SUMMARISED_SINKS for shape in own.values())
            if given != {"sink"} or settings.sink in SUMMARISED_SINKS or not summarised:
                raise SurgeryError(
                    f"{model.name} already has windowed layers. If they keep their first tokens, --sink "
                    "logit or --sink none alone refits them. For any other change, convert its source "
                    "again."
                )
        elif settings.window_layers is None and given & {"window", "sink"}:
            raise SurgeryError(
                "--window and --sink describe windowed layers. Say which, as in --window-layers 50%."
            )

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        if own := window_shapes(model):
            return Change(
                {
                    layer: _checked(
                        model, replace(shape, sink=str(settings.sink), first_tokens=0, summary=False)
                    )
                    for layer, shape in own.items()
                }
            )
        window, sink = (
            settings.window or DEFAULT_WINDOW,
            settings.sink or _default_sink(model, settings),
        )
        first, context = FIRST_TOKENS * (sink == "first"), context_of(model, settings)
        if window + first >= context:
            raise SurgeryError(
                f"A window of {window:,} tokens, with {SINK_WORDS[sink]}, saves nothing at a context "
                f"of {context:,}. Lower --window, or raise --context."
            )
        named = named_layers(model, settings, "window_layers")
        if twice := [layer for layer, count in Counter(named).items() if count > 1]:
            raise SurgeryError(f"--window-layers names layer {twice[0]} twice.")
        tight = [layer for layer, own in enumerate(model.sliding_windows) if own and own <= window + first]
        if useless := sorted(set(named) & set(tight)):
            raise SurgeryError(
                f"Layer {useless[0]} of {model.name} has a window of "
                f"{model.sliding_windows[useless[0]]:,} already, so one of {window:,} saves nothing."
            )
        room = replace(room, free=[layer for layer in room.free if layer not in tight])
        layers, by_measurement = take_layers(model, settings, "window_layers", room)
        heads = settings.groups or model.stock_shape.kv_heads
        shape = _shape(model, heads, window, sink)
        candidates = dict.fromkeys(room.free * by_measurement, shape)
        return Change(dict.fromkeys(layers, shape), {"window": window, "sink": sink}, candidates)

    def apply(self, layer: "Layer", shape: WindowShape, settings: ConvertSettings) -> "Replacement":
        import torch

        from surgery.methods.layer import Replacement
        from surgery.methods.sinks import with_sink_logits
        from surgery.methods.summaries import summary_for

        new = (
            Group().apply(layer, shape, settings)
            if shape.kv_heads < layer.weights.kv_heads
            else Replacement(layer.weights)
        )
        if shape.summary:
            fitted = (each for each in summary_for(layer, new, shape) if each is not None)
            return replace(new, beside=dict(zip(shape.summary_tensors(), fitted, strict=True)))
        if shape.sink != "logit":
            return new
        assert not isinstance(new.attention, dict)
        weights = new.attention.to(torch.float32).to(layer.observed.runtime.device)
        weights, logits = with_sink_logits(weights, layer.observed, shape.window)
        return replace(new, attention=weights, beside={SINK_LOGITS: logits})

    def stand_in(self, shape: WindowShape) -> "StandIn":
        from surgery.methods.sinks import sink_stand_in
        from surgery.methods.summaries import summary_stand_in
        from surgery.modeling.window_kernel import Reach

        if shape.sink == "logit":
            return partial(sink_stand_in, shape.window)
        reach = Reach(shape.window, shape.first_tokens)
        return (
            partial(summary_stand_in, shape)
            if shape.summary
            else lambda _: lambda heads: heads.attended(reach)
        )

    def describe(self, settings: ConvertSettings) -> str:
        sink = SINK_WORDS[str(settings.sink)]
        if settings.window_layers is None:
            return f"Its windowed layers were refitted to have {sink}."
        return (
            f"Layers {markdown.code(settings.window_layers)} were given a window of {settings.window:,} "
            f"tokens and {sink}."
        )

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        name = f"window{len(window_shapes(converted))}" + f"-{settings.sink}" * (settings.sink != "first")
        return name if settings.window_layers else str(settings.sink)

    def label(self, settings: ConvertSettings) -> str:
        layers = str(settings.window_layers)
        return (
            f"window {layers if len(layers) < 12 else layers[:8] + '...'} x {settings.window}, "
            f"{settings.sink}"
        )

    def describe_layers(self, model: Architecture) -> Iterator[str]:
        shapes = window_shapes(model)
        for shape in dict.fromkeys(shapes.values()):
            layers = ", ".join(str(layer) for layer in shapes if shapes[layer] == shape)
            yield f"Windowed layers {layers}: the last {shape.window:,} tokens, and {SINK_WORDS[shape.sink]}."

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        if model.positions > 2 * DEFAULT_WINDOW:
            yield from ({"window_layers": share} for share in ("50%", "67%"))

    def read(self, model: Architecture, sizes: str) -> WindowShape | None:
        if not (
            found := re.fullmatch("([1-9][0-9]*)(?: (first|constant|logit|none))?(?: heads ([0-9]+))?", sizes)
        ):
            return None
        heads, sink = (found[3] and Group().read(model, found[3])) or model.stock_shape, found[2] or "first"
        return _shape(model, heads.kv_heads, int(found[1]), sink)

    def options(self, model: Architecture, settings: ConvertSettings) -> Iterator[str]:
        usual = min(DEFAULT_WINDOW, context_of(model, settings) // 8)
        sizes = [usual] if settings.engine else [usual, usual // 2, usual * 2]
        return (f"window {size} {_default_sink(model, settings)}" for size in sizes if size)


def _shape(model: Architecture, kv_heads: int, window: int, sink: str) -> WindowShape:
    sizes, first = (model.query_heads, kv_heads, model.head_dim), FIRST_TOKENS * (sink == "first")
    return _checked(model, WindowShape(*sizes, window, sink, first, summary=sink in SUMMARISED_SINKS))


def _checked(model: Architecture, shape: WindowShape) -> WindowShape:
    if shape.sink == "logit" and (model.family.sinks or model.family.gated):
        cause = "has sink logits of its own" if model.family.sinks else "gates its heads in place of a sink"
        raise SurgeryError(f"{model.name} {cause}. Use --sink none or --sink first.")
    if shape.sink == "constant" and model.family.title not in WINDOW_FAMILIES:
        raise SurgeryError(
            f"--sink constant is for vLLM, which runs it in {', '.join(WINDOW_FAMILIES)} only."
        )
    return shape


def _default_sink(model: Architecture, settings: ConvertSettings) -> str:
    if settings.has_budget and settings.engine == "vllm" and model.family.title in WINDOW_FAMILIES:
        return "constant"
    for_engine = "logit" if model.family.title in LOGIT_FAMILIES else "none"
    return for_engine if settings.engine else "first"


def window_shapes(model: Architecture) -> dict[int, WindowShape]:
    return {layer: shape for layer, shape in enumerate(model.shapes) if isinstance(shape, WindowShape)}
