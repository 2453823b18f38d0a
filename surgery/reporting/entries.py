"""What a report shows: a model and its baseline, or a sweep's points and their source. No torch."""

from dataclasses import dataclass, field

from surgery.architecture.model import Architecture
from surgery.results.evaluation import Evaluation, Measurements
from surgery.transforms.registry import other_kind

SERVED_IN = "bfloat16"  # whatever the run computed in, so that FP8 is always a halving
DEFAULT_CONTEXT = 8192


def served_bytes(model: Architecture, context: int, fp8_cache: bool = False) -> int:
    """One sequence's cache and state."""
    return model.cache_bytes(context, SERVED_IN) // (2 if fp8_cache else 1) + model.state_bytes(SERVED_IN)


@dataclass(frozen=True)
class Entry:
    name: str  # in our own words
    series: str  # entries of one series share a colour
    architecture: Architecture
    measured: Measurements
    compared: Evaluation | None  # with the baseline, unless this is it
    layer_errors: list[float] = field(default_factory=list)
    command: str | None = None

    @property
    def fp8_cache(self) -> bool:
        return bool(self.compared and self.compared.fp8_cache)

    def bytes_at(self, context: int) -> int:
        return served_bytes(self.architecture, context, self.fp8_cache)


@dataclass(frozen=True)
class Report:
    title: str
    evaluation: Evaluation  # any one: all share their text and machine
    entries: list[Entry]  # any baseline first
    context: int
    verdict: str | None = None
    best: str | None = None  # an entry's name
    command: str | None = None  # that makes it
    failures: dict[str, str] = field(default_factory=dict)

    def cache_share(self, entry: Entry) -> float:
        return entry.bytes_at(self.context) / self.entries[0].bytes_at(self.context)

    @property
    def method(self) -> str:
        run = self.evaluation
        return (
            f"Scored on {run.windows} sequences of up to {run.seq_len:,} tokens of {run.data}, "
            f"on {run.device} in {run.dtype}. KL is from the first row, in nats a token. Cache is one "
            f"sequence's at {self.context:,} tokens, in 16 bits unless it is FP8, with any fixed state."
        )


def series_of(model: Architecture, method: str | None) -> str:
    return other_kind(model) or method or "model"
