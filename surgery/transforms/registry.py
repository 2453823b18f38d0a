"""The list of transforms, and the shapes that they plan together. No torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surgery.architecture.cache_size import SERVED_IN
from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.settings.base import flag_name
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings
from surgery.text.spec import context_of, text_shape
from surgery.transforms.base import Room, Transform
from surgery.transforms.group import Group
from surgery.transforms.latent import Latent
from surgery.transforms.layers import named_layers
from surgery.transforms.linear import Linear
from surgery.transforms.planned import Planned
from surgery.transforms.widen import Widen
from surgery.transforms.window import Window

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement
    from surgery.planner.search import Choice

# Where two plan the same layer, the later converts it. A sweep tries them in this order, the cheapest first.
METHODS: tuple[Transform, ...] = (Group(), Latent(), Linear(), Window(), Widen())
PLANNED = Planned(METHODS)
TRANSFORMS = (*METHODS, PLANNED)


@dataclass(frozen=True)
class ShapePlan:
    source: Architecture
    converted: Architecture
    settings: ConvertSettings  # with defaults worked out
    by_layer: dict[int, Transform]
    chosen_layers: list[int] | None  # by measurement, or evenly spaced until they are ranked
    # Of the last transform that chooses layers. Where two do, they share one search, and the earlier takes
    # the cheapest.
    chooser: tuple[Transform, Mapping[int, LayerShape]] | None
    is_ranked: bool

    @property
    def layers_known(self) -> bool:
        return self.chooser is None or self.is_ranked

    @property
    def choice(self) -> "Choice | None":
        from surgery.planner.search import Choice

        if self.chooser is None or self.is_ranked:
            return None
        (transform, candidates), context = self.chooser, context_of(self.source, self.settings)
        shape, whole = next(iter(candidates.values())), self.source.cache_size(SERVED_IN).at(context)

        def held(each: LayerShape) -> int:
            return each.cache_bytes(context, 2) + each.state_bytes(2)

        layers = sorted({*candidates, *(self.chosen_layers or [])})
        savings = {layer: (held(self.source.shapes[layer]) - held(shape)) / whole for layer in layers}
        return Choice(repr(shape), transform.stand_in(shape), len(self.chosen_layers or []), savings)

    @property
    def extra_flops(self) -> float:
        """For each calibration token."""
        return sum(
            t.extra_flops(self.converted, self.converted.shapes[layer]) for layer, t in self.by_layer.items()
        )

    def ranked(self, ranking: list[int]) -> "ShapePlan":
        return plan_shapes(self.source, self.settings, ranking)

    def replace(self, layer: "Layer") -> "Replacement":
        from surgery.methods.layer import Replacement

        if layer.index not in self.source.convertible_layers:
            return Replacement({})
        if transform := self.by_layer.get(layer.index):
            new = transform.apply(layer, self.converted.shapes[layer.index], self.settings)
        else:
            new = Replacement(layer.weights)  # the converted model may store them in another layout
        if not self.settings.cache_dtype:
            return new
        from surgery.methods.balancing import balanced  # pooling never waits for its imports

        return balanced(new, layer)


def plan_shapes(
    source: Architecture, settings: ConvertSettings, ranking: list[int] | None = None
) -> ShapePlan:
    """Plan every layer's shape, or refuse, from the config alone."""
    asked = [each for each in TRANSFORMS if each.asked(settings)] or TRANSFORMS[:1]
    if source.family.encoder_decoder and (settings.calibrates or not all(t.encoder_decoders for t in asked)):
        raise SurgeryError(
            f"{source.name} is an encoder-decoder, and those can only be pooled. "
            "Use --groups with --method mean, first or random, and then `surgery uptrain`."
        )
    for transform in (PLANNED, *METHODS):
        transform.check(source, settings)
    settings, chooser = settings.override(method=settings.method or settings.default_method), None
    context_of(source, settings)  # refuses one that is too long
    free, chosen = _unnamed_layers(source, settings, asked), list[int]()
    free = [layer for layer in dict.fromkeys([*(ranking or []), *free]) if layer in free]
    shapes: dict[int, LayerShape] = {}
    by_layer: dict[int, Transform] = {}
    for transform in asked:
        change = transform.plan(source, settings, Room(free, bool(ranking)))
        settings = settings.override(**change.defaults)
        shapes |= change.shapes
        by_layer |= dict.fromkeys(sorted(change.shapes.keys() & source.convertible_layers), transform)
        if transform.layers_key:
            free = [layer for layer in free if layer not in change.shapes]
        if change.candidates:
            chooser, chosen = (transform, change.candidates), [*chosen, *change.shapes]
    if settings.calibrates:
        text_shape(source, settings)  # refuses lengths that cannot work
    converted = source.with_shapes(shapes)
    return ShapePlan(source, converted, settings, by_layer, sorted(chosen) or None, chooser, bool(ranking))


def _unnamed_layers(source: Architecture, settings: ConvertSettings, asked: Sequence[Transform]) -> list[int]:
    owners: dict[int, str] = {}
    for key in (each.layers_key for each in asked if each.layers_key and getattr(settings, each.layers_key)):
        for layer in named_layers(source, settings, key):
            if owners.setdefault(layer, key) != key:
                raise SurgeryError(
                    f"Layer {layer} is named twice, by {flag_name(owners[layer])} and by "
                    f"{flag_name(key)}. Keep one."
                )
    return [layer for layer in source.convertible_layers if layer not in owners]


def asked_for(settings: ConvertSettings) -> list[Transform]:
    """In the order in which names and sentences list them."""
    return [transform for transform in reversed(TRANSFORMS) if transform.asked(settings)]


def describe_layers(model: Architecture) -> list[str]:
    native = model.layers - len(model.convertible_layers)
    own = [f"{native} of its {model.layers} layers are linear in the source, and stay as they are."] * bool(
        native
    )
    return own + [sentence for transform in TRANSFORMS for sentence in transform.describe_layers(model)]


def default_points(model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
    for transform in TRANSFORMS:
        if transform.encoder_decoders or not model.family.encoder_decoder:
            yield from transform.candidates(model, engine)


def other_kind(model: Architecture) -> str | None:
    """The label of its layers that are not ordinary attention, if it has any."""
    return next(
        (
            "windowed" if isinstance(shape, SoftmaxShape) else shape.label
            for shape in model.shapes
            if type(shape) is not SoftmaxShape and shape.convertible
        ),
        None,
    )
