"""What a sweep finds, and which point it chooses. No torch."""

from dataclasses import dataclass, field

from surgery.results.estimate import Estimate
from surgery.results.evaluation import Decision, Evaluation, Measurements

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
    estimate: Estimate | None = None  # of making it, in a dry run
    worst_kl: float | None = None
    decision: Decision | None = None


@dataclass(frozen=True)
class Sweep:
    model: str
    output: str
    context: int
    points: list[Point]
    baseline: Measurements | None = None  # a dry run has none
    best: Point | None = None  # within the budget, if there is one
    verdict: str | None = None
    report: str | None = None  # the page's path
    seconds: float = 0
