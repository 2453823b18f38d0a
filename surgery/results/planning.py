"""What the planner chose, and what it chose among. No torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannedLayer:
    layer: int
    shape: str  # as --layers writes it
    cache_share: float  # of this layer's own in the source
    cost: float | None  # its estimated part of the loss, if that was saved


@dataclass(frozen=True)
class TriedPlan:
    """Run with rough layers on the planner's own text, so these figures only rank plans."""

    name: str
    cache_share: float
    kl: float  # at the end of a full context
    recall_kl: float
    recalled: float
    chosen: bool = False


@dataclass(frozen=True)
class Planning:
    layers: list[PlannedLayer]
    cache_bytes: int  # of one sequence, in 16 bits or --cache-dtype, and as any engine of --for counts them
    cache_share: float  # of the source's in 16 bits
    tried: list[TriedPlan]
    notes: list[str]  # on a rival that loses less, and on what --for cost
    seconds: float

    @property
    def entries(self) -> dict[int, str]:
        return {each.layer: each.shape for each in self.layers}
