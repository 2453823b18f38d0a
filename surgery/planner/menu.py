"""The shapes that a plan may give a layer, and the cache that a plan takes, from the config alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from surgery.architecture.cache_size import ROUNDED_SHARES
from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.common.units import format_bytes
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.plans.entries import read_entry, read_plan
from surgery.plans.heads import valid_groups
from surgery.plans.latent import default_rope_dim
from surgery.settings.convert import DEFAULT_WINDOW, ConvertSettings
from surgery.settings.layer_specs import UNCHANGED
from surgery.transforms.base import Transform
from surgery.transforms.registry import TRANSFORMS

Entries = dict[int, str]  # by layer, as --layers writes them. A layer that is left out stays unchanged

MOST_HEAD_COUNTS = 3
LATENT_SIXTEENTHS = 12, 10, 8, 7, 6, 5, 4, 3, 2, 1  # of a layer's cache
# With many K/V heads, a rotary key of one head's width is most of a large latent's error. So a planned key
# doubles at each of these sizes, in heads. Each doubling also enlarges Q.
WIDER_ROPE_AT = 8, 24
LATENT_STEP = 32  # the block of a rounded cache, which a latent should fill


@dataclass(frozen=True)
class Option:
    entry: str
    shape: LayerShape

    @property
    def transform(self) -> Transform:
        return TRANSFORMS[type(self.shape)]


class Menu:
    """A *local* option forgets distant tokens. A *narrow* one keeps every token, in fewer numbers."""

    def __init__(self, model: Architecture, settings: ConvertSettings) -> None:
        self.model, self.settings, self.context = model, settings, model.context(settings.context)
        self.layer_bytes, self._shape = cache(self._layer_bytes), cache(self._read_shape)
        self.engine, self._share = ENGINES[settings.engine], ROUNDED_SHARES.get(settings.cache_bits or 0, 1)
        self.whole, options = self.engine.cache_bytes(model.shapes, self.context), {}
        for entry in self._entries():
            with suppress(SurgeryError):
                options[entry] = Option(entry, read_entry(model, entry))
        self.options = {entry: each for entry, each in options.items() if self._is_usable(each)}
        self.narrow = [each for each in self.options.values() if not each.transform.is_local]
        local = [each for each in self.options.values() if each.transform.is_local]
        # The search runs the first. One whose loss it underestimates competes only if no other is as small.
        self.local = [each for each in local if not each.transform.rough_stand_in]
        least = min((self.layer_bytes(0, each.entry) for each in self.local), default=math.inf)
        self.local += [each for each in local if self.layer_bytes(0, each.entry) < least]

    @cached_property
    def unrestricted(self) -> "Menu":
        """Without --for. Its options are the ones that are measured, so every engine shares that work."""
        if not self.settings.engine:
            return self
        return Menu(self.model, self.settings.model_copy(update={"engine": None}))

    @cached_property
    def mixable(self) -> list[str]:
        """The narrow options that the engine serves in some layers only, beside the first local one."""

        def example(narrow: str) -> Entries:
            return self.made_local(self.local_layers[:1]) | {self.shrunk_by(narrow)[-1]: narrow}

        return [each.entry for each in self.narrow if self.is_served(example(each.entry))]

    @property
    def budget(self) -> float:
        """In bytes of a 16-bit cache. transformers holds a float32 model's in twice as many."""
        size, width = self.settings.max_cache or math.inf, DTYPE_BYTES[self.model.dtype]
        if size < 1:
            return size * self.whole
        return size if self.settings.engine or self.settings.cache_dtype else size * 2 / width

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

    def _entries(self) -> Iterator[str]:
        """The options to measure. Some may be refused."""
        model, mixes = self.model, self.engine.mixes_layers
        yield from (f"heads {groups}" for groups in valid_groups(model)[::-1][:MOST_HEAD_COUNTS])
        whole = model.stock_shape.cached_numbers
        step = LATENT_STEP if whole >= 8 * LATENT_STEP else 2
        if self.engine.latent:
            yield "latent {}+{} normed".format(*self.engine.latent)
        for count in () if self.engine.latent else LATENT_SIXTEENTHS:
            size = whole * count // 16 // step * step
            doublings = sum(size >= at * model.head_dim for at in WIDER_ROPE_AT) if mixes else 0
            if size > (rope := default_rope_dim(model, size * 3 // 4, model.head_dim << doublings)):
                yield f"latent {min(size - rope, model.hidden)}+{rope}{'' if mixes else ' normed'}"
        yield "linear"
        usual, sink = min(DEFAULT_WINDOW, self.context // 8), self.engine.default_sink(model, has_budget=True)
        yield from (
            f"window {size} {sink}" for size in ([usual, usual // 2, usual * 2] if mixes else [usual]) if size
        )

    def _layer_bytes(self, layer: int, entry: str) -> int:
        """Without an engine's padding."""
        return ENGINES[None].cache_bytes([self._shape(layer, entry)], self.context, self._share)

    def _read_shape(self, layer: int, entry: str) -> LayerShape:
        return read_plan(self.model, {layer: entry}).get(layer, self.model.shapes[layer])

    def is_served(self, entries: Entries) -> bool:
        if self.engine.mixes_layers:
            return True
        return bool(self.engine.route(self.model.with_shapes(read_plan(self.model, entries))).model_type)

    def bytes(self, entries: Entries) -> int:
        """Of one sequence, as the engine sets it aside."""
        shapes = [self._shape(layer, entries.get(layer, UNCHANGED)) for layer in range(self.model.layers)]
        return self.engine.cache_bytes(shapes, self.context, self._share)

    def _is_usable(self, option: Option) -> bool:
        layers = self.shrunk_by(option.entry)
        example = layers[::2] if option.transform.is_local else layers
        return bool(layers) and self.is_served(dict.fromkeys(example, option.entry))

    def combined(self, narrow: str) -> str:
        """The first local option with that narrow one's size, if one layer can have both."""
        both = f"{self.local[0].entry} {narrow}"
        with suppress(SurgeryError):
            read_entry(self.model, both)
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
        """A plan within the budget, to stand for the real one in a dry run. Refuses if there is none."""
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
            f"{format_bytes(size)} in 16 bits, or {size / self.whole:.1%} of its cache. Raise --max-cache"
            + ("." if self.settings.cache_dtype else ", or add --cache-dtype.")
        )


def most_local(model: Architecture) -> int:
    """Some layers must see the whole context."""
    return len(model.convertible_layers) - math.ceil(len(model.convertible_layers) / 8)
