"""What `inspect` returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GroupOption:
    groups: int
    attention: str
    cache_bytes_per_token: int
    cache_bytes: int  # at the context and batch size
    parameters_saved: int
    loads: bool  # under the tensor parallelism asked for
    cache_bytes_per_gpu: int | None
    sequences_that_fit: int | None = None  # of the context, beside the weights, in --gpu-memory


@dataclass(frozen=True)
class OnPaper:
    """The source or a budget, with a cache in 16 bits or rounded, as the engine of --for counts it."""

    max_cache: float | None
    cache_dtype: str | None
    cache_bytes: int  # of one sequence
    cache_share: float
    sequences_that_fit: int | None


@dataclass(frozen=True)
class Inspection:
    model: str
    family: str
    attention: str
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    sliding_window: int | None
    stock_output: bool
    dtype: str
    context: int
    batch_size: int
    tensor_parallel: int
    current: GroupOption
    valid_groups: list[int] = field(default_factory=list)
    options: list[GroupOption] = field(default_factory=list)
    shapes: list[dict[str, Any]] = field(default_factory=list)  # each layer's kind and sizes
    state_bytes: int = 0  # of one sequence, beside its cache
    kv_heads_by_layer: list[int] = field(default_factory=list)  # `kv_heads` is the largest
    description: list[str] = field(default_factory=list)  # of the layers that are not ordinary attention
    rivals: dict[str, int] = field(default_factory=dict)  # `current.cache_bytes`, were the cache rounded
    advice: list[str] = field(default_factory=list)  # what can be done for it
    convertible: bool = True
    on_paper: list[OnPaper] = field(default_factory=list)
