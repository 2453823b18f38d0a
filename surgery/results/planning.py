"""What a search chose for a budget. No torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PlannedLayer:
    layer: int
    shape: str  # as --layers writes it
    cache_share: float  # of this layer's own in the source
    cost: float | None  # its estimated part of the loss, if that was saved


@dataclass(frozen=True)
class CurvePoint:
    """The search's estimate for another budget. It is surest near the budget that was asked for."""

    cache_share: float
    kl: float


@dataclass(frozen=True)
class Planning:
    layers: list[PlannedLayer]
    cache_bytes: int  # of one sequence, in 16 bits or --cache-dtype, and as its engine counts them
    cache_share: float  # of the source's in 16 bits
    notes: list[str]  # on a rounded cache that loses less
    seconds: float
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def entries(self) -> dict[int, str]:
        return {each.layer: each.shape for each in self.layers}
