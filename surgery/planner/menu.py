"""What a search may choose, and the cache that a choice takes, from the config alone. No torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.common.units import format_bytes
from surgery.engines.base import Engine
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.vllm_cache import BLOCK
from surgery.modeling.window_shape import FITTED, WindowShape
from surgery.plans.window import window_shape
from surgery.settings.convert import WINDOW_FACTORS, ConvertSettings, usual_window

if TYPE_CHECKING:
    from surgery.plans.request import Request

Changes = dict[int, LayerShape]  # by layer. One that is left out stays as it is
Unit = tuple[int, int]  # a layer, and one of its K/V heads, or 0 for all of them


@dataclass(frozen=True)
class Menu:
    model: Architecture
    settings: ConvertSettings
    local: Changes  # the shape of each layer that may change, when all of it does
    engine: Engine
    by_head: bool = False

    @classmethod
    def of(cls, request: "Request") -> "Menu":
        """For a budget, for a share of the layers, or else for fitting the summaries of given windows."""
        model, settings, engine = request.source, request.settings, request.engine
        if request.candidates:
            return cls(model, settings, request.candidates, engine)
        if not settings.has_budget:
            return cls(model, settings, dict(request.converted.layers_of(WindowShape)), engine, by_head=True)
        context = request.context
        size, sink = usual_window(context), engine.default_sink(model, True)
        shape = window_shape(model, model.stock_shape.kv_heads, size, sink)
        wider = (
            n
            for n in model.convertible_layers
            if min(context, model.sliding_windows[n] or context) > 2 * size
        )
        local: Changes = dict.fromkeys(wider, shape)
        if not local:
            raise SurgeryError(f"No window shrinks the cache of {model.name} at {context:,} tokens.")
        engine.require(model.with_shapes(dict(list(local.items())[::2])))
        engine.require_parallel(model, settings.tensor_parallel or 1)
        return cls(model, settings, local, engine, by_head=sink == FITTED)

    @property
    def context(self) -> int:
        return self.model.context(self.settings.context)

    @property
    def gpus(self) -> int:
        return self.settings.tensor_parallel or 1

    @property
    def window(self) -> int:
        """The usual size."""
        return next(iter(self.local.values())).sliding_window or 1

    @property
    def windows(self) -> range:
        if not (self.by_head and self.settings.has_budget) or self.window < 2 * BLOCK:
            return range(self.window, self.window + 1)
        most = min(self.context // 4, int(self.window * WINDOW_FACTORS[-1]))
        return range(int(self.window * WINDOW_FACTORS[0]) // BLOCK * BLOCK, most + 1, BLOCK)

    def window_in(self, layer: int, chosen: int) -> int:
        return chosen if len(self.windows) > 1 else self.local[layer].sliding_window or 1

    def fitted_windows(self, layer: int) -> list[int]:
        own = self.local[layer].sliding_window or 1
        sizes = (int(own * factor) for factor in WINDOW_FACTORS)
        return [size for size in sizes if size <= self.windows[-1]] if len(self.windows) > 1 else [own]

    @property
    def units(self) -> list[Unit]:
        heads = range(self.model.stock_shape.kv_heads if self.by_head else 1)
        return [(layer, head) for layer in self.local for head in heads]

    def changes(self, units: Iterable[Unit], window: int) -> Changes:
        """With those units made local. A layer whose own window is as small stays as it is."""
        chosen: dict[int, set[int]] = {}
        for layer, head in sorted(units):
            chosen.setdefault(layer, set()).add(head)
        changes = {layer: self.local[layer] for layer in chosen}
        for layer, heads in chosen.items() if self.by_head else ():
            shape, own = changes.pop(layer), self.model.sliding_windows[layer]
            assert isinstance(shape, WindowShape)
            if (size := self.window_in(layer, window)) < (own or math.inf):
                kept = tuple(head for head in range(shape.kv_heads) if head not in heads)
                changes[layer] = replace(shape, window=size, global_heads=kept).with_window(own)
        return changes

    def shapes(self, changes: Mapping[int, LayerShape]) -> list[LayerShape]:
        return [changes.get(layer, shape) for layer, shape in enumerate(self.model.shapes)]

    @property
    def rounding(self) -> float:
        return self.settings.cache.share(self.model.head_dim) if self.settings.cache else 1

    def bytes(self, changes: Mapping[int, LayerShape]) -> int:
        """Of one sequence, as the engine sets it aside on all GPUs together."""
        return self.engine.cache_bytes(self.shapes(changes), self.context, self.rounding, self.gpus)

    @cached_property
    def whole(self) -> int:
        return self.engine.cache_bytes(self.model.shapes, self.context, 1, self.gpus)

    @property
    def budget(self) -> float:
        """In bytes of a 16-bit cache. transformers holds a float32 model's in twice as many."""
        size, width = self.settings.max_cache or math.inf, DTYPE_BYTES[self.model.dtype]
        if size < 1:
            return size * self.whole
        in_16_bits = self.settings.cache_dtype or self.settings.engine in ("vllm", "llama.cpp")
        return size if in_16_bits else size * 2 / width

    def require_reachable(self) -> None:
        if (least := self.bytes(self.changes(self.units, self.windows[0]))) > min(
            self.budget, self.whole - 1
        ):
            if least >= self.whole:
                raise SurgeryError(
                    f"In {self.engine.name}, no window shrinks the cache of {self.model.name} at "
                    f"{self.context:,} tokens. Use --groups or --latent-dim."
                )
            raise SurgeryError(
                f"At {self.context:,} tokens, windows alone take {format_bytes(least)} of the cache of "
                f"{self.model.name} in {self.engine.name}. The least budget that can be met is --max-cache "
                f"{math.ceil(1000 * least / self.whole) / 10:g}%"
                + ("." if self.settings.cache_dtype else ", or less with --cache-dtype.")
            )
