"""A sliding window with an attention sink."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from surgery.modeling.softmax_shape import SINK_LOGITS
from surgery.modeling.window_shape import FITTED, WindowShape
from surgery.transforms.base import Transform
from surgery.transforms.group import Group

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, StandIn


class Window(Transform):
    def apply(self, layer: "Layer", shape: WindowShape, method: str | None) -> "Replacement":
        import torch

        from surgery.methods.fitted_summary import fitted_for
        from surgery.methods.layer import Replacement
        from surgery.methods.sinks import with_sink_logits
        from surgery.methods.summaries import summary_for

        new = Replacement(layer.weights)
        if shape.kv_heads < layer.weights.kv_heads:
            new = Group().apply(layer, shape, method)
        if shape.sink == FITTED:
            return replace(new, beside=fitted_for(layer, new, shape))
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
        if shape.summary:
            return partial(summary_stand_in, shape)
        return lambda _: lambda heads: heads.attended(reach)
