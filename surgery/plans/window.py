"""The shape of a sliding window with an attention sink, and the layers that it would shrink."""

from collections import Counter

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.window_shape import WindowShape
from surgery.plans.layers import named_layers
from surgery.settings.convert import FIRST_TOKENS, SINK_WORDS, SUMMARISED_SINKS, ConvertSettings


def window_shape(model: Architecture, kv_heads: int, window: int, sink: str) -> WindowShape:
    if sink == "logit" and (model.family.sinks or model.family.gated):
        cause = "has sink logits of its own" if model.family.sinks else "gates its heads in place of a sink"
        raise SurgeryError(f"{model.name} {cause}. Use --sink none or --sink first.")
    if sink == "constant" and model.family.interleaved_rotary:
        raise SurgeryError(f"--sink constant does not suit the RoPE of {model.name}. Use --sink fitted.")
    first = FIRST_TOKENS if sink == "first" else 0
    return WindowShape(
        model.query_heads, kv_heads, model.head_dim, window, sink, first, sink in SUMMARISED_SINKS
    )


def shrunk_layers(
    model: Architecture, settings: ConvertSettings, shape: WindowShape, free: list[int]
) -> list[int]:
    """Those of `free` that have no window as tight. It refuses one that would save nothing."""
    kept, context = shape.window + shape.first_tokens, model.context(settings.context)
    if kept >= context:
        raise SurgeryError(
            f"A window of {shape.window:,} tokens, with {SINK_WORDS[shape.sink]}, saves nothing at a context "
            f"of {context:,}. Lower --window, or raise --context."
        )
    named = named_layers(model, settings, "window_layers")
    if twice := [layer for layer, count in Counter(named).items() if count > 1]:
        raise SurgeryError(f"--window-layers names layer {twice[0]} twice.")
    tight = {layer for layer, own in enumerate(model.sliding_windows) if own and own <= kept}
    if useless := sorted(tight.intersection(named)):
        raise SurgeryError(
            f"Layer {useless[0]} of {model.name} has a window of {model.sliding_windows[useless[0]]:,} "
            f"already, so one of {shape.window:,} saves nothing."
        )
    return [layer for layer in free if layer not in tight]
