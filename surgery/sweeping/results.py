"""What a sweep finds, and which point it chooses. No torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from surgery.evaluation.results import Evaluation, Measurements
from surgery.settings import SweepSettings

if TYPE_CHECKING:
    from surgery.estimation import Estimate

SOURCE, FP8_SUFFIX = "source", " + FP8"


@dataclass(frozen=True)
class Point:
    name: str
    command: str | None  # that makes it. The source needs none
    fp8_cache: bool
    cache_bytes: int  # of one sequence at the sweep's context, in 16 bits or FP8, with any fixed state
    cache_share: float  # of the source's
    kl: float | None = None
    evaluation: Evaluation | None = None
    layer_errors: list[float] = field(default_factory=list)
    seconds: float | None = None  # to make it
    error: str | None = None
    estimate: "Estimate | None" = None  # of making it, in a dry run


@dataclass(frozen=True)
class Sweep:
    model: str
    output: str
    context: int
    baseline: Measurements | None  # a dry run has none
    points: list[Point]
    best: Point | None  # within the budget, if there is one
    verdict: str | None
    report: str | None  # the page's path
    seconds: float


def choose(points: list[Point], budget: SweepSettings) -> tuple[Point | None, str | None]:
    """The least KL within a limit on cache, and otherwise the least cache within a limit on KL."""
    limits = [f"a KL of {budget.max_kl:g}"] if budget.max_kl is not None else []
    limits += [f"{budget.max_cache:.1%} of the cache"] if budget.max_cache else []
    if not limits:
        return None, None
    scored = [(point.kl, point.cache_share, point) for point in points if point.kl is not None]
    within = [
        (kl, share, point)
        for kl, share, point in scored
        if (budget.max_kl is None or kl <= budget.max_kl) and share <= (budget.max_cache or 1) and share < 1
    ]
    if not within:
        return (
            None,
            f"No point is within {' and '.join(limits)}. Widen that, or uptrain with --uptrain-tokens.",
        )
    kl, share, best = min(within, key=lambda each: each[:2] if budget.max_cache else each[1::-1])
    advice = " Turn on your engine's FP8 cache, as with vLLM's --kv-cache-dtype fp8." * best.fp8_cache
    return best, (
        f"Within {' and '.join(limits)}, the best is {best.name}: KL {kl:.3g} at {share:.1%} of the cache."
        f"{' It needs no conversion.' * (best.command is None)}{advice}"
    )
