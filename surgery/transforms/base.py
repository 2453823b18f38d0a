"""The interface of a conversion. No torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from surgery.architecture.model import Architecture
from surgery.modeling.layer_shape import LayerShape
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings

if TYPE_CHECKING:
    from surgery.calibration.layer import Layer, Replacement
    from surgery.calibration.search import StandIn

SWEEP_FACTORS = 2, 4  # by which the default points of a sweep shrink the cache


@dataclass(frozen=True)
class Change:
    shapes: Mapping[int, LayerShape]  # by layer
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that the transform worked out
    # If its layers are chosen by measurement: each candidate's shape. Until then they are evenly spaced.
    candidates: Mapping[int, LayerShape] = field(default_factory=dict)


@dataclass(frozen=True)
class Room:
    """What earlier transforms have left to this one."""

    free: list[int]  # the layers that none has claimed; if `ranked`, from the cheapest to convert
    ranked: bool


class Transform(ABC):
    """Each conversion subclasses this, and is listed in registry.py."""

    size_keys: ClassVar[tuple[str, ...]]  # the settings that `label` states. The first asks for the transform
    layers_key: ClassVar[str | None] = None  # the setting that says which layers, if it does not take all
    encoder_decoders: ClassVar[bool] = False  # whether it converts those too

    def asked(self, settings: ConvertSettings) -> bool:
        return getattr(settings, self.size_keys[0]) is not None

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        """Refuse its stray flags, or a source with its layers. Called even when it was not asked for."""
        return

    @abstractmethod
    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        """The new shapes, or a refusal."""

    @abstractmethod
    def apply(self, layer: "Layer", shape: Any, settings: ConvertSettings) -> "Replacement":
        """Convert one layer to the shape that `plan` gave it."""

    @abstractmethod
    def describe(self, settings: ConvertSettings) -> str:
        """A sentence for the model card."""

    @abstractmethod
    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        """Its part of the default output's name."""

    def label(self, settings: ConvertSettings) -> str:
        """Its part of the name of a sweep's point."""
        return ""

    def describe_layers(self, model: Architecture) -> Iterator[str]:
        """Sentences about the model's layers of its kind."""
        return iter(())

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        """The settings of a sweep's default points. Some may be refused."""
        return iter(())

    def stand_in(self, shape: Any) -> "StandIn":
        """A cheap imitation of its layer, if it chooses layers by measurement."""
        raise NotImplementedError

    def extra_flops(self, model: Architecture, shape: Any) -> float:
        """For a token in one layer, beyond what every calibrated conversion costs."""
        return 0
