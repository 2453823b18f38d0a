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
    from surgery.methods.layer import Layer, Replacement, RoughFits
    from surgery.planner.rounds import StandIn

SEE_INSPECT = "`surgery inspect` lists the conversions that suit it."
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
    word: ClassVar[str | None] = None  # that starts its entries in --layers
    entry_form: ClassVar[str] = ""  # as an error shows it
    rough_stand_in: ClassVar[bool] = False  # whether `stand_in` may be much better than the real layer
    sizes_share_work: ClassVar[bool] = False  # whether `rough_fits` gives more sizes at little more cost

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

    def read(self, model: Architecture, sizes: str) -> LayerShape | None:
        """The shape of an entry of --layers, from what follows `word`. None if that is not its form."""
        return None

    def options(self, model: Architecture, settings: ConvertSettings) -> Iterator[str]:
        """The entries that the planner measures. It skips those that are refused."""
        return iter(())

    def rough_fits(self, layer: "Layer", first: Any) -> "RoughFits":
        """For the planner, if it has no stand-in. `first` is the shape that it will ask for first."""
        raise NotImplementedError
