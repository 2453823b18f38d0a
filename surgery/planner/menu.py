"""The shapes that a plan may give a layer, and the cache that a plan takes, from the config alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

from surgery.architecture.allocation import allocated_bytes
from surgery.architecture.cache_size import ROUNDED_SHARES, SERVED_IN, CacheSize
from surgery.architecture.model import Architecture
from surgery.common.units import format_bytes
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import UNCHANGED
from surgery.text.spec import context_of
from surgery.transforms.base import Transform
from surgery.transforms.registry import PLANNED

Entries = dict[int, str]  # by layer, as --layers writes them. A layer that is left out stays unchanged


@dataclass(frozen=True)
class Option:
    entry: str
    transform: Transform
    shape: LayerShape


class Menu:
    """A *local* option forgets distant tokens. A *narrow* one keeps every token, in fewer numbers."""

    def __init__(self, model: Architecture, settings: ConvertSettings) -> None:
        self.model, self.settings, self.context = model, settings, context_of(model, settings)
        self.layer_bytes, self._shape = cache(self._layer_bytes), cache(self._read_shape)
        self.whole = self.bytes_of(model.shapes, rounded=False)
        options = {}
        for transform in PLANNED.others.values():
            for entry in transform.options(model, settings):
                with suppress(SurgeryError):
                    options[entry] = Option(entry, *PLANNED.entry(model, entry))
        self.options = {entry: each for entry, each in options.items() if self._is_usable(each)}
        self.narrow = [each for each in self.options.values() if not each.transform.layers_key]
        local = [each for each in self.options.values() if each.transform.layers_key]
        # An option whose stand-in flatters it competes only where no other is as small.
        # The search runs the first.
        self.local = [each for each in local if not each.transform.rough_stand_in]
        least = min((self.layer_bytes(0, each.entry) for each in self.local), default=math.inf)
        self.local += [each for each in local if self.layer_bytes(0, each.entry) < least]

    @cached_property
    def unrestricted(self) -> "Menu":
        """Without --for. Its options are the ones that are measured, so every engine shares that work."""
        return (
            Menu(self.model, self.settings.model_copy(update={"engine": None}))
            if self.settings.engine
            else self
        )

    @cached_property
    def mixable(self) -> list[str]:
        """The narrow options that the engine serves in some layers only, beside the first local one."""

        def example(narrow: str) -> Entries:
            return self.made_local(self.local_layers[:1]) | {self.shrunk_by(narrow)[-1]: narrow}

        return [each.entry for each in self.narrow if self.is_served(example(each.entry))]

    @property
    def budget(self) -> float:
        """In bytes."""
        size = self.settings.max_cache or math.inf
        return size * self.whole if size < 1 else size

    @property
    def local_layers(self) -> list[int]:
        """Those that the first local option would shrink."""
        return self.shrunk_by(self.local[0].entry) if self.local else []

    def made_local(self, layers: Sequence[int]) -> Entries:
        """With the first local option. Where there is none, there are no such layers."""
        return dict.fromkeys(layers, self.local[0].entry) if layers else {}

    def shrunk_by(self, entry: str) -> list[int]:
        layers = self.model.convertible_layers
        return [
            layer for layer in layers if self.layer_bytes(layer, entry) < self.layer_bytes(layer, UNCHANGED)
        ]

    def _layer_bytes(self, layer: int, entry: str) -> int:
        """Without an engine's padding."""
        return self._size([self._shape(layer, entry)]).rounded(self.settings.cache_bits).at(self.context)

    def _read_shape(self, layer: int, entry: str) -> LayerShape:
        return PLANNED.shapes(self.model, {layer: entry}).get(layer, self.model.shapes[layer])

    def bytes(self, entries: Entries) -> int:
        return self.bytes_of([self._shape(n, entries.get(n, UNCHANGED)) for n in range(self.model.layers)])

    def bytes_of(self, shapes: Sequence[LayerShape], rounded: bool = True) -> int:
        """Of one sequence, as any engine of --for sets it aside."""
        bits = self.settings.cache_bits if rounded else None
        if engine := self.settings.engine:
            return allocated_bytes(shapes, engine, self.context, ROUNDED_SHARES[bits] if bits else 1)
        return self._size(shapes).rounded(bits).at(self.context)

    def _size(self, shapes: Sequence[LayerShape]) -> CacheSize:
        return replace(self.model, shapes=tuple(shapes)).cache_size(SERVED_IN)

    def is_served(self, entries: Entries) -> bool:
        if not (engine := self.settings.engine):
            return True
        from surgery.exporting.engines import engine_route  # imports torch

        return bool(
            engine_route(self.model.with_shapes(PLANNED.shapes(self.model, entries)), engine).model_type
        )

    def _is_usable(self, option: Option) -> bool:
        layers = self.shrunk_by(option.entry)
        example = layers[::2] if option.transform.layers_key else layers
        return bool(layers) and self.is_served(dict.fromkeys(example, option.entry))

    def combined(self, narrow: str) -> str:
        """The first local option with that narrow one's size, if one layer can have both."""
        both = f"{self.local[0].entry} {narrow}"
        with suppress(SurgeryError):
            PLANNED.entry(self.model, both)
            return both
        return self.local[0].entry

    def uniform_plans(self, order: Sequence[int]) -> Iterator[Entries]:
        """Each has a local option in the first layers of `order`, and at most one narrow size in all."""
        for narrow in (None, *(each.entry for each in self.narrow)):
            others = dict.fromkeys(self.shrunk_by(narrow), narrow) if narrow else {}
            local = self.combined(narrow or UNCHANGED) if order else UNCHANGED
            for count in range(0 if narrow else 1, len(order) + 1):
                yield others | dict.fromkeys(order[:count], local)

    def provisional(self) -> Entries:
        """A plan within the budget, to stand for the real one in a dry run.

        Or a refusal, if there is none.
        """
        spread = sorted(self.local_layers, key=lambda layer: (layer % 2, layer % 4, layer))
        plans = sorted(self.uniform_plans(spread[: most_local(self.model)]), key=self.bytes, reverse=True)
        within = (plan for plan in plans if self.bytes(plan) <= min(self.budget, self.whole - 1))
        if found := next(filter(self.is_served, within), None):
            return found
        served = f" that {self.settings.engine} serves" if self.settings.engine else ""
        if (least := next(filter(self.is_served, reversed(plans)), None)) is None:
            raise SurgeryError(
                f"No conversion{served} shrinks the cache of {self.model.name} at {self.context:,} tokens."
            )
        size = self.bytes(least)
        raise SurgeryError(
            f"At {self.context:,} tokens, the smallest plan{served} for {self.model.name} takes "
            f"{format_bytes(size)}, or {size / self.whole:.1%} of its cache. Raise --max-cache"
            + ("." if self.settings.cache_dtype else ", or add --cache-dtype.")
        )


def most_local(model: Architecture) -> int:
    """Some layers must see the whole context."""
    return len(model.convertible_layers) - math.ceil(len(model.convertible_layers) / 8)
