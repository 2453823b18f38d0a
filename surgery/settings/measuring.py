"""The settings of `inspect`, `eval` and `sweep`. No torch."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from surgery.common.units import parse_share
from surgery.settings.base import Flag, Settings
from surgery.settings.choices import Dtype, StoredDtype
from surgery.settings.fields import (
    DTYPE_FLAG,
    Amount,
    Count,
    Counts,
    Data,
    Device,
    Length,
    TargetField,
    TextField,
    data_flag,
    seq_len_flag,
    split_commas,
)


class InspectSettings(Settings):
    context: Annotated[Count | None, Flag("Tokens in a sequence.", "L", "up to 8192", ("--seq-len",))] = None
    batch_size: Annotated[Count, Flag("Sequences served at once.", "B", aliases=("--batch",))] = 1
    tensor_parallel: Annotated[Count, Flag("Show the cache on each of N GPUs, and what loads.", "N")] = 1
    dtype: Annotated[StoredDtype | None, Flag("Of the cache.", default="the model's")] = None


class EvalSettings(Settings):
    baseline: Annotated[str | None, Flag("The model to compare with, usually the source.", "MODEL")] = None
    data: Annotated[Data | None, data_flag("score", "the Python manual")] = None
    text_field: TextField = "text"
    target_field: TargetField = None
    seq_len: Annotated[Length | None, seq_len_flag("up to 1024")] = None
    windows: Annotated[Count | None, Flag("Sequences to score, or T5's pairs.", "N", "up to 8, or 128")] = (
        None
    )
    batch_size: Annotated[Count, Flag("Sequences at once, in scoring and timing.", "B")] = 1
    speed: Annotated[bool, Flag("Time prefill and decoding.")] = True
    recall: Annotated[bool, Flag("Run the recall probes.")] = True
    recall_lengths: Annotated[
        Counts | None, Flag("Of the probes, as 1k,4k.", "L,L", "1/8, 1/2 and all of --seq-len")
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
    fp8_cache: Annotated[bool, Flag("Round the model's cache to FP8, and not the baseline's.")] = False
    prompt: Annotated[str | None, Flag("Also show how each model continues this text.")] = None
    record: Annotated[bool, Flag("Add the result to an output's model card.")] = True
    device: Device = "auto"
    dtype: Annotated[Dtype, DTYPE_FLAG] = "auto"

    @model_validator(mode="after")
    def _nothing_unused(self) -> Self:
        if (self.contexts or self.batch_sizes or self.largest_batch) and (self.fp8_cache or not self.speed):
            raise ValueError(
                "--no-speed and --fp8-cache time nothing, "
                "so leave out --contexts, --batch-sizes and --largest-batch."
            )
        if 1 in (self.contexts or []):
            raise ValueError("a context of 1 leaves nothing to decode. Give --contexts of 2 or more.")
        if self.task_limit and not self.tasks:
            raise ValueError("--task-limit needs --tasks.")
        return self


class SweepSettings(Settings):
    max_kl: Annotated[Amount | None, Flag("Choose the smallest cache within this KL.", "KL")] = None
    max_cache: Annotated[
        Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_share)] | None,
        Flag("Choose the least KL within this share of the cache, as 25%.", "SHARE"),
    ] = None
    context: Annotated[Count | None, Flag("The length at which caches are compared.", "L", "up to 8192")] = (
        None
    )
    fp8: Annotated[bool, Flag("Score each point with an FP8 cache too.")] = True
    keep_models: Annotated[str | None, Flag("Keep each point here.", "DIR", "delete it once scored")] = None
