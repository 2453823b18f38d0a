"""What a report shows: a model and its baseline, or a sweep's points and their source. No torch."""

from dataclasses import dataclass, field

from surgery.architecture.cache_size import CacheSize
from surgery.architecture.cache_types import CACHE_TYPES
from surgery.results.evaluation import Evaluation, Measurements, Rival, Verdict
from surgery.results.sweep import FP8_SUFFIX


@dataclass(frozen=True)
class Entry:
    name: str  # in our own words
    measured: Measurements
    compared: Evaluation | None  # with the baseline, unless this is it
    series: str = ""  # entries of one series share a colour
    size: CacheSize = field(default_factory=lambda: CacheSize([], 0))  # in 16 bits. Only a report knows it
    layer_errors: list[float] = field(default_factory=list)
    command: str | None = None
    head_dim: int = 128

    @property
    def fp8_cache(self) -> bool:
        return bool(self.compared and self.compared.cache_bits == 8)

    def bytes_at(self, context: int) -> int:
        cache = CACHE_TYPES.get((self.compared and self.compared.cache_dtype) or "")
        return self.size.scaled(cache.share(self.head_dim) if cache else 1).at(context)


@dataclass(frozen=True)
class Report:
    title: str
    evaluation: Evaluation  # any one: all share their text and machine
    entries: list[Entry]  # any baseline first
    context: int
    verdict: Verdict | None = None
    choice: str | None = None  # a sweep's, as a sentence
    best: str | None = None  # an entry's name
    command: str | None = None  # that makes it
    failures: dict[str, str] = field(default_factory=dict)

    def cache_share(self, entry: Entry) -> float:
        if entry.compared and entry.compared.engine and entry.compared.cache_share:
            return entry.compared.cache_share
        if whole := self.entries[0].bytes_at(self.context):
            return entry.bytes_at(self.context) / whole
        return (entry.compared and entry.compared.cache_share) or 1.0

    @property
    def rivals(self) -> dict[str, Rival]:
        """By name, but for those that are entries too."""
        baseline, found = self.entries[0].name, {}
        for entry in self.entries:
            for rival in entry.compared.rivals if entry.compared else []:
                owner = baseline if rival.of == "baseline" else entry.name
                if rival.bits != 8 or all(each.name != owner + FP8_SUFFIX for each in self.entries):
                    found[f"{owner} + {rival.bits}-bit cache"] = rival
        return found

    @property
    def method(self) -> str:
        run = self.evaluation
        return (
            f"Scored on {run.windows} sequences of up to {run.seq_len:,} tokens of {run.data}, "
            f"on {run.device} in {run.dtype}. KL is from the first row, in nats a token. "
            f"Cache is one sequence's at {self.context:,} tokens, with any "
            "fixed state, in 16 bits unless it is rounded. Rounding is simulated."
        )
