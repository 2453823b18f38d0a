"""The settings of `inspect`, `eval` and `sweep`. No torch."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from surgery.architecture.cache_types import CacheType, cache_for
from surgery.common.units import parse_share
from surgery.settings.base import Flag, Settings
from surgery.settings.choices import CacheDtype, Dtype, EngineName, StoredDtype
from surgery.settings.fields import (
    DTYPE_FLAG,
    Amount,
    Bytes,
    Context,
    Count,
    Counts,
    Data,
    Device,
    Length,
    Seconds,
    Share,
    TargetField,
    TextField,
    Tokens,
    data_flag,
    seq_len_flag,
    split_commas,
)

DEFAULT_MAX_KL, DEFAULT_MIN_RECALL = 0.05, 0.95


class InspectSettings(Settings):
    context: Annotated[Tokens | None, Flag("The length that you serve.", "L", "up to 8192")] = None
    batch_size: Annotated[Count, Flag("Sequences served at once.", "B")] = 1
    tensor_parallel: Annotated[Count, Flag("Show the cache on each of N GPUs, and what loads.", "N")] = 1
    gpu_memory: Annotated[
        Bytes | None, Flag("Show how many sequences fit in GPUs of this size, as 80G.", "SIZE")
    ] = None
    engine: Annotated[EngineName | None, Flag("Count caches as this engine does, and show budgets.")] = None
    dtype: Annotated[StoredDtype | None, Flag("Of the cache.", default="the model's")] = None


class Limits(Settings):
    """They decide the verdict, and nothing that is measured."""

    max_kl: Annotated[
        Amount | None, Flag("The most KL on the worst kind of text.", "KL", str(DEFAULT_MAX_KL))
    ] = None
    min_recall: Annotated[
        Share | None,
        Flag(
            "The least share of the baseline's recall and task scores.", "SHARE", f"{DEFAULT_MIN_RECALL:.0%}"
        ),
    ] = None

    @property
    def given(self) -> bool:
        return self.max_kl is not None or self.min_recall is not None


class EvalSettings(Limits):
    baseline: Annotated[str | None, Flag("The model to compare with, usually the source.", "MODEL")] = None
    context: Context = None
    quick: Annotated[bool, Flag("One look at less text, and no long replies, rivals or timing.")] = False
    rivals: Annotated[bool, Flag("Score 8-bit and 4-bit caches too.")] = True
    data: Annotated[Data | None, data_flag("score", "built-in prose, technical text and code")] = None
    text_field: TextField = "text"
    target_field: TargetField = None
    seq_len: Annotated[Length | None, seq_len_flag("up to 1024")] = None
    windows: Annotated[
        Count | None, Flag("Sequences to score, or T5's pairs.", "N", "until the verdict is decided")
    ] = None
    batch_size: Annotated[Count, Flag("Sequences at once, in scoring and timing.", "B")] = 1
    speed: Annotated[bool, Flag("Time prefill and decoding.")] = True
    recall: Annotated[bool, Flag("Run the recall probes.")] = True
    recall_lengths: Annotated[
        Counts | None, Flag("Of the probes, as 1k,4k.", "L,L", "a quarter and all of --context")
    ] = None
    contexts: Annotated[Counts | None, Flag("Time at these too, as 1k,8k.", "L,L", "three in a report")] = (
        None
    )
    batch_sizes: Annotated[Counts | None, Flag("Time batches of these sizes too, as 1,16.", "B,B")] = None
    largest_batch: Annotated[bool, Flag("Find the largest batch that a CUDA GPU can hold.")] = False
    chat: Annotated[bool, Flag("Judge a chat model's replies.")] = True
    tasks: Annotated[
        Annotated[list[str], BeforeValidator(split_commas)] | None,
        Flag("Of lm-evaluation-harness, by name or YAML file.", "TASK,TASK"),
    ] = None
    task_limit: Annotated[Count | None, Flag("Examples of each task.", "N", "all")] = None
    cache_dtype: Annotated[
        CacheDtype | None,
        Flag("Round the model's cache, and not the baseline's.", default="the one that it was made for"),
    ] = None
    engine: Annotated[
        EngineName | None, Flag("Count and round caches as this engine does.", default="the model's")
    ] = None
    max_time: Annotated[Seconds | None, Flag("Add no more text after this long, as 10m.", "TIME")] = None
    prompt: Annotated[str | None, Flag("Also show how each model continues this text.")] = None
    record: Annotated[bool, Flag("Add the result to an output's model card.")] = True
    device: Device = "auto"
    dtype: Annotated[Dtype, DTYPE_FLAG] = "auto"

    @property
    def cache(self) -> CacheType | None:
        return cache_for(self.cache_dtype, self.engine)

    @model_validator(mode="after")
    def _nothing_unused(self) -> Self:
        if (self.contexts or self.batch_sizes or self.largest_batch) and (self.cache_dtype or not self.speed):
            raise ValueError(
                "--no-speed and a rounded cache time nothing, "
                "so leave out --contexts, --batch-sizes and --largest-batch."
            )
        if 1 in (self.contexts or []):
            raise ValueError("a context of 1 leaves nothing to decode. Give --contexts of 2 or more.")
        if self.min_recall is not None and not self.recall:
            raise ValueError("--min-recall needs the probes that --no-recall skips.")
        if self.task_limit and not self.tasks:
            raise ValueError("--task-limit needs --tasks.")
        return self


class SweepSettings(Limits):
    max_kl: Annotated[
        Amount | None, Flag("Choose the smallest cache within this KL on every kind of text.", "KL")
    ] = None
    max_cache: Annotated[
        Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_share)] | None,
        Flag("Choose the least KL within this share of the cache, as 25%.", "SHARE"),
    ] = None
    context: Context = None
    fp8: Annotated[bool, Flag("Score each point with an FP8 cache too.")] = True
    keep_models: Annotated[str | None, Flag("Keep each point here.", "DIR", "delete it once scored")] = None
