"""What a calibration pass measured on its held-out text. No torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    name: str
    damping: float
    length: float  # the multiple of the solved correction
    error_before: float
    error_after: float
    kept: bool


@dataclass(frozen=True)
class LayerReport:
    """Errors are the RMS, over held-out tokens, of the hidden state's relative distance from the source's."""

    layer: int
    error: float
    worst_window_error: float
    steps: list[Step]
    head_groups: list[list[int]]
    attention_in_fp32: bool


@dataclass(frozen=True)
class LayerRank:
    """KL from the source when only this layer is replaced by a cheap stand-in."""

    layer: int
    kl: float
    recall_kl: float  # on answers that lie far back


@dataclass(frozen=True)
class SearchPoint:
    """A set of layers that the search ran, with the stand-in in each."""

    layers: list[int]
    cache_share: float  # at the context, with nothing else converted
    kl: float  # at the end of a full context
    recall_kl: float  # on answers that lie far back in it
    recalled: float  # the share of those answers that come back whole


@dataclass(frozen=True)
class Tuning:
    steps: int
    kl_before: float
    kl_after: float
    kept: bool


@dataclass(frozen=True)
class Calibration:
    data: str
    data_sha256: str  # of the token ids
    tokens: int
    held_out_tokens: int
    seq_len: int
    device: str
    dtype: str
    resumed_from_layer: int
    kl: float
    worst_window_kl: float
    perplexity: float
    source_perplexity: float
    layers: list[LayerReport]
    tuning: Tuning | None
    ranking: list[LayerRank] | None  # if layers were chosen by measurement; the cheapest to swap first
    warnings: list[str] = field(default_factory=list)  # of what was left out of the data

    context: int | None = None  # the longest distance that the text covered
    kl_by_kind: dict[str, float] = field(default_factory=dict)
    facts: int = 0  # in the held-out text, and how many of them come back whole
    recalled: int = 0
    source_recalled: int = 0
    curve: list[SearchPoint] = field(default_factory=list)  # from no layers up
    search_seconds: float | None = None

    runtimes: list[str] = field(default_factory=list)  # each device and dtype in turn, if it was resumed
