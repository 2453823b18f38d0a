"""What a training run measured. No torch."""

from dataclasses import dataclass, field

from surgery.results.estimate import Estimate


@dataclass(frozen=True)
class HeldOut:
    perplexity: float
    kl: float | None  # from the teacher, if there is one


@dataclass(frozen=True)
class Training:
    data: str
    data_sha256: str  # the first 16 digits, of the text as far as it was read
    steps: int
    tokens: int
    repeats: float | None  # passes over the text, if its end was reached
    resumed_from_step: int
    held_out_tokens: int
    before: HeldOut
    after: HeldOut
    teacher_perplexity: float | None
    relative_rate: float  # the default peak step of V and O, as a share of each tensor's RMS
    trained_parameters: int
    tokens_per_second: float  # of the steps alone
    processes: int
    sharded: bool
    device: str
    dtype: str
    runtimes: list[str] = field(default_factory=list)  # each device and dtype in turn, if it was resumed


@dataclass(frozen=True)
class Uptraining:
    model: str
    teacher: str | None
    output: str
    objective: str
    train: str
    steps: int
    tokens: int
    batch_size: int
    seq_len: int
    resumed_from_step: int
    seconds: float
    training: Training | None
    estimate: Estimate | None  # of a dry run, which writes nothing
    warnings: list[str]
