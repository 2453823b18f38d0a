"""The interface of a conversion."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from surgery.modeling.layer_shape import ModelSizes

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, StandIn


class Transform(ABC):
    """Each kind of layer subclasses this, and is listed in registry.py."""

    @abstractmethod
    def apply(self, layer: "Layer", shape: Any, method: str | None) -> "Replacement":
        """`method` says how K/V heads are shared."""

    def stand_in(self, shape: Any) -> "StandIn":
        """A cheap imitation of a local layer, for a search."""
        raise NotImplementedError

    def extra_flops(self, model: ModelSizes, shape: Any) -> float:
        """For a token in one layer, beyond what every calibrated conversion costs."""
        return 0
