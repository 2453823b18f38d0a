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
    """The loss that the search expects from converting this layer, beside the chosen ones."""

    layer: int
    kl: float


@dataclass(frozen=True)
class SearchPoint:
    """A step of the search, on a document of its own."""

    layers: list[int]  # those that were converted, in some heads or all
    cache_share: float  # at the context, with nothing else converted
    kl: float  # past the window
    recall_kl: float  # on answers that lie far back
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
    curve: list[SearchPoint] = field(default_factory=list)  # the search's steps
    search_seconds: float | None = None

    runtimes: list[str] = field(default_factory=list)  # each device and dtype in turn, if it was resumed
