"""What `export` and `push` return."""

from dataclasses import dataclass, field

from surgery.results.estimate import Estimate


@dataclass(frozen=True)
class Route:
    model_type: str | None  # None if there is an obstacle
    obstacle: str | None  # a sentence or two, with what would export


@dataclass(frozen=True)
class Gap:
    dtype: str  # in which both models ran
    largest_logit_gap: float
    kl: float
    allowed_kl: float


@dataclass(frozen=True)
class Export:
    model: str
    output: str
    model_type: str
    gguf: str | None  # the file's path
    gaps: list[Gap]  # of the stock model from the unexported one. Empty if it was stock already
    seconds: float
    estimate: Estimate | None = None  # of a dry run, which writes nothing
    serve: dict[str, list[str]] = field(default_factory=dict)  # commands, by engine


@dataclass(frozen=True)
class Push:
    model: str
    repo_id: str
    revision: str
    files: dict[str, int]  # their bytes
    deleted: list[str]  # from the repo, since they would shadow the new ones
    url: str | None  # of the commit. A dry run has none
    warnings: list[str] = field(default_factory=list)
