"""What an evaluation finds. No torch."""

from dataclasses import dataclass, field
from typing import Literal

from surgery.results.estimate import Estimate

Decision = Literal["ship", "borderline", "do not ship"]
SHIP: Decision = "ship"
BORDERLINE: Decision = "borderline"
DO_NOT_SHIP: Decision = "do not ship"
# The kinds of text that every evaluation may have, beside those of its data.
CHAT, LONG_REPLIES, LONG_CONTEXT = "chat", "long replies", "long context"


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    reasons: list[str]  # the gravest first
    next_step: str = ""


@dataclass(frozen=True)
class Interval:
    """A figure, and its paired error bar."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Recall:
    length: int
    passkey: float | None  # the share of five-digit codes given back whole, if the length has room for one
    copy: float  # the share of a random run's tokens that are predicted when it comes again
    facts: int = 0
    by_task: dict[str, float] = field(default_factory=dict)  # `passkey`, for each way of asking
    log_probability: float | None = None  # of a whole answer, on average


@dataclass(frozen=True)
class RecallKept:
    """The model's recall beside the baseline's, at one length."""

    length: int
    probe: str  # "facts", or "copying" where the baseline recalls too few of those
    share: Interval | None  # of the answers' summed probability. None if the baseline fails both
    log_probability_change: Interval | None
    says_nothing: list[str]  # the probes and tasks that the baseline itself fails


@dataclass(frozen=True)
class Recovery:
    """A score as a share of the baseline's, with the answers that only one of them gets right."""

    metric: str
    examples: int
    share: Interval | None  # None if the baseline scores too little to tell
    lost: int
    won: int
    log_probability_change: Interval | None = None


@dataclass(frozen=True)
class Rival:
    """The baseline, or the model, with a rounded cache."""

    of: Literal["baseline", "model"]
    bits: int
    cache_bytes: int  # at the context
    cache_share: float  # of the baseline's in 16 bits
    worst_kl: float
    kl_by_kind: dict[str, float]
    recall: Recall | None  # at the context
    cache_dtype: str | None = None
    model_kl: float | None = None  # the model's worst on the same text


@dataclass(frozen=True)
class Load:
    """Serving one batch at one context."""

    context: int
    batch_size: int
    out_of_memory: bool = False
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None  # on CUDA, weights included


@dataclass(frozen=True)
class Chat:
    turns: int
    ended: float  # the share of replies that stop by themselves
    looped: float  # the share that end in a loop
    prompt: str = ""  # the first, and its reply, unless it came from --data
    reply: str = ""
    longest: int | None = None  # in tokens


@dataclass(frozen=True)
class Measurements:
    name: str
    perplexity: float
    parameters: int = 0
    cache_bytes_per_token: int = 0
    state_bytes: int = 0
    cache_bytes_per_source_token: int | None = None  # of an encoder-decoder
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    sample: str | None = None
    recall: list[Recall] | None = None
    loads: list[Load] | None = None
    largest_batch: int | None = None  # at the longest context timed
    chat: Chat | None = None
    tasks: dict[str, dict[str, float]] | None = None  # by task, then by metric
    cache_bytes: int | None = None  # of one sequence at the context, with its fixed state
    long_replies: Chat | None = None


@dataclass(frozen=True)
class Evaluation:
    verdict: Verdict | None = field(default=None, kw_only=True)  # it needs a baseline
    model: Measurements
    data: str
    seq_len: int
    windows: int
    dtype: str
    device: str = ""
    batch_size: int = 1
    prompt: str | None = None
    baseline: Measurements | None = None
    kl: float | None = None
    worst_window_kl: float | None = None
    top1_agreement: float | None = None
    break_even_tokens: int | None = None  # the context past which the model's larger state saves memory
    task_limit: int | None = None
    machine: dict[str, str] = field(default_factory=dict)
    report: str | None = None  # the page's path
    warnings: list[str] = field(default_factory=list)

    context: int | None = None  # the longest length at which quality was measured
    cache_share: float | None = None  # at the context, of the baseline's in 16 bits
    kl_by_kind: dict[str, float] = field(default_factory=dict)
    kl_intervals: dict[str, Interval] = field(default_factory=dict)
    worst_kl: float | None = None
    recall_kept: list[RecallKept] = field(default_factory=list)
    # By kind of reply, then "ended" or "looped": the model's share of replies less the baseline's.
    reply_changes: dict[str, dict[str, Interval]] = field(default_factory=dict)
    rivals: list[Rival] = field(default_factory=list)
    quick: bool = False
    max_kl: float | None = None  # the limits, if they were given
    min_recall: float | None = None
    cache_bits: int | None = None  # of the model's cache, if it was rounded
    cache_dtype: str | None = None
    engine: str | None = None  # whose caches the rivals are, and whose bytes the shares count
    reading: Recovery | None = None  # of answers about real text, far back in a full context
    task_recovery: dict[str, Recovery] = field(default_factory=dict)
    kl_p99: float | None = None  # over every token of text
    greedy_agreement: float | None = None  # how often 32 tokens in a row are the baseline's likeliest
    looks: int = 1  # the rounds of measuring

    @property
    def misses_limits(self) -> bool:
        given = self.max_kl is not None or self.min_recall is not None
        return given and (self.verdict is None or self.verdict.decision == DO_NOT_SHIP)


@dataclass(frozen=True)
class PlannedEvaluation:
    """What a dry run returns."""

    model: str
    baseline: str | None
    context: int
    tokens: int  # that the models read, in all
    decoding_steps: int  # at most
    estimate: Estimate
