"""What `convert` returns."""

from dataclasses import dataclass, field
from typing import Any

from surgery.results.calibration import Calibration
from surgery.results.estimate import Estimate
from surgery.results.evaluation import Evaluation
from surgery.results.export import Export, Route
from surgery.results.planning import Planning


@dataclass(frozen=True)
class CacheShape:
    attention: str
    kv_heads: int
    cache_bytes_per_token: int
    state_bytes: int
    layers: list[dict[str, Any]]  # each one's kind and sizes
    kv_heads_by_layer: list[int]  # `kv_heads` is the largest
    description: list[str]  # of the layers that are not ordinary attention
    cache_bytes: int | None = None  # of one sequence at the conversion's context, with the fixed state
    windows: list[int | None] = field(default_factory=list)  # by layer
    engine_cache_bytes: int | None = None  # the same in 16 bits, as the engine of --for sets it aside


@dataclass(frozen=True)
class Conversion:
    model: str
    output: str
    method: str
    dtype: str  # of the cache figures
    before: CacheShape
    after: CacheShape
    break_even_tokens: int | None  # the context past which linear layers save memory
    parameters_saved: int  # linear layers add some
    trust_remote_code: bool  # whether loading the output with transformers needs it
    export: Route | None  # if it does: the stock architecture that it exports to, or why there is none
    calibration: Calibration | None  # of a method that reads text
    warnings: list[str]
    seconds: float = 0
    estimate: Estimate | None = None  # of a dry run, which writes nothing
    chosen_layers: list[int] | None = None  # by measurement. In a dry run, evenly spaced stand-ins
    context: int | None = None
    serve: dict[str, list[str]] = field(default_factory=dict)  # commands, by engine
    plan: Planning | None = None  # with --max-cache or --max-kl
    evaluation: Evaluation | None = None  # the quick one that then ends `convert`
    exported: Export | None = None  # and the form that the engine of --for loads, if that is another

    @property
    def misses_limits(self) -> bool:
        return self.evaluation is not None and self.evaluation.misses_limits
