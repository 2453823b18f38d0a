"""The interface of a conversion."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from surgery.modeling.layer_shape import ModelSizes

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, RoughFits, StandIn


class Transform(ABC):
    """Each kind of layer subclasses this, and is listed in registry.py."""

    is_local = False  # whether its layers forget distant tokens
    rough_stand_in = False  # whether `stand_in` may be much better than the real layer
    sizes_share_work = False  # whether `rough_fits` gives more sizes at little more cost

    @abstractmethod
    def apply(self, layer: "Layer", shape: Any, method: str | None) -> "Replacement":
        """`method` says how K/V heads are shared."""

    def stand_in(self, shape: Any) -> "StandIn":
        """A cheap imitation of a local layer, for a search."""
        raise NotImplementedError

    def rough_fits(self, layer: "Layer", first: Any) -> "RoughFits":
        """Quick fits of any other layer, for the planner. `first` is the shape that it asks for first."""
        raise NotImplementedError

    def extra_flops(self, model: ModelSizes, shape: Any) -> float:
        """For a token in one layer, beyond what every calibrated conversion costs."""
        return 0
