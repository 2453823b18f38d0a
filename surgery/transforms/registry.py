"""The list of transforms, and the shapes that they plan together. No torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.data.lengths import text_shape
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings
from surgery.transforms.base import Transform
from surgery.transforms.group import Group
from surgery.transforms.latent import Latent
from surgery.transforms.linear import Linear
from surgery.transforms.widen import Widen

if TYPE_CHECKING:
    from surgery.calibration.layer import Layer, Replacement
    from surgery.calibration.ranking import StandIn

# Where two plan the same layer, the later converts it. A sweep tries them in this order, the cheapest first.
TRANSFORMS: tuple[Transform, ...] = (Group(), Latent(), Linear(), Widen())


@dataclass(frozen=True)
class ShapePlan:
    source: Architecture
    converted: Architecture
    settings: ConvertSettings  # with defaults worked out
    by_layer: dict[int, Transform]
    chooser: Transform | None  # the one that chooses its layers by measurement
    is_ranked: bool

    @property
    def layers_known(self) -> bool:
        return self.chooser is None or self.is_ranked

    @property
    def chosen_layers(self) -> list[int] | None:
        return sorted(layer for layer, each in self.by_layer.items() if each is self.chooser) or None

    @property
    def stand_in(self) -> "StandIn | None":
        return self.chooser.stand_in() if self.chooser and not self.is_ranked else None

    @property
    def extra_flops(self) -> float:
        """For each calibration token."""
        return sum(
            t.extra_flops(self.converted, self.converted.shapes[layer]) for layer, t in self.by_layer.items()
        )

    def ranked(self, ranking: list[int]) -> "ShapePlan":
        return plan_shapes(self.source, self.settings, ranking)

    def replace(self, layer: "Layer") -> "Replacement":
        from surgery.calibration.layer import Replacement

        if transform := self.by_layer.get(layer.index):
            return transform.apply(layer, self.converted.shapes[layer.index], self.settings)
        return Replacement(layer.weights)  # the converted model may store them in another layout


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
    for transform in TRANSFORMS:
        transform.check(source, settings)
    settings, chooser = settings.override(method=settings.method or settings.default_method), None
    shapes: dict[int, LayerShape] = {}
    by_layer: dict[int, Transform] = {}
    for transform in asked:
        change = transform.plan(source, settings, ranking)
        settings = settings.override(**change.defaults)
        chooser = transform if change.by_measurement else chooser
        shapes |= change.shapes
        by_layer |= dict.fromkeys(change.shapes, transform)
    if settings.calibrates:
        text_shape(source, settings)  # refuses lengths that cannot work
    return ShapePlan(source, source.with_shapes(shapes), settings, by_layer, chooser, bool(ranking))


def asked_for(settings: ConvertSettings) -> list[Transform]:
    """In the order in which names and sentences list them."""
    return [transform for transform in reversed(TRANSFORMS) if transform.asked(settings)]


def describe_layers(model: Architecture) -> list[str]:
    return [sentence for transform in TRANSFORMS for sentence in transform.describe_layers(model)]


def default_points(model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
    for transform in TRANSFORMS:
        if transform.encoder_decoders or not model.family.encoder_decoder:
            yield from transform.candidates(model, engine)


def other_kind(model: Architecture) -> str | None:
    """The label of its layers that are not ordinary attention, if it has any."""
    return next((shape.label for shape in model.shapes if not isinstance(shape, SoftmaxShape)), None)
