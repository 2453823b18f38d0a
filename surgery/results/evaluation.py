"""What an evaluation finds. No torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recall:
    length: int
    passkey: float | None  # the share of five-digit codes given back whole, if the length has room for one
    copy: float  # the share of a random run's tokens that are predicted when it comes again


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
    prompt: str  # the first, and its reply
    reply: str


@dataclass(frozen=True)
class Measurements:
    name: str
    perplexity: float
    parameters: int
    cache_bytes_per_token: int
    state_bytes: int
    cache_bytes_per_source_token: int | None = None  # of an encoder-decoder
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    sample: str | None = None
    recall: list[Recall] | None = None
    loads: list[Load] | None = None
    largest_batch: int | None = None  # at the longest context timed
    chat: Chat | None = None
    tasks: dict[str, dict[str, float]] | None = None  # by task, then by metric


@dataclass(frozen=True)
class Evaluation:
    model: Measurements
    baseline: Measurements | None
    kl: float | None
    worst_window_kl: float | None
    top1_agreement: float | None
    break_even_tokens: int | None  # the context past which the model's larger state saves memory
    data: str
    seq_len: int
    windows: int
    batch_size: int
    prompt: str | None
    device: str
    dtype: str
    reply_kl: float | None = None  # on the baseline's replies, of a chat model
    fp8_cache: bool = False  # the model's, and never the baseline's
    task_limit: int | None = None
    machine: dict[str, str] = field(default_factory=dict)
    report: str | None = None  # the page's path
    warnings: list[str] = field(default_factory=list)
