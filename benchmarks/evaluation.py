"""Where familiar losses fall on the verdict's scale, and how long the default evaluation takes to say so.

python benchmarks/evaluation.py HuggingFaceTB/SmolLM2-135M-Instruct '--max-cache 50%' --context 4096

MODEL as it is, with a q8_0 cache, with its weights rounded to q4_0, and after each conversion is evaluated
beside it with nothing stored and no speed figures. On a CPU, times are the processor's, so other work does
not count.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from conversions import Runs, conversion_benchmark

import surgery
from surgery.architecture.cache_types import GGML_BLOCK
from surgery.checkpoint.files import Checkpoint
from surgery.common.runtime import Runtime
from surgery.evaluation.subject import Subject
from surgery.inference.rounded_cache import to_q4


def save_rounded(subject: Subject, folder: Path) -> None:
    model = subject.load(Runtime.choose("cpu", "float32"))
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and weight is not model.get_input_embeddings().weight and "head" not in name:
            weight.copy_(to_q4(weight.view(-1, GGML_BLOCK)).view_as(weight))
    model.save_pretrained(folder)
    for path in subject.files.side_files():
        shutil.copyfile(path, folder / path.name)


def seconds_of(work: Callable[[], Any], runtime: Runtime) -> tuple[float, Any]:
    clock = time.process_time if runtime.device.type == "cpu" else runtime.clock
    started, result = clock(), work()
    return clock() - started, result


@torch.no_grad()
def forward_seconds(subject: Subject, context: int, runtime: Runtime) -> float:
    model, tokens = subject.load(runtime), torch.arange(context, device=runtime.device)[None] % 1000
    return seconds_of(partial(model, tokens, use_cache=False), runtime)[0]


def rows(runs: Runs) -> Iterator[dict[str, Any]]:
    subject, runtime = Subject.of(Checkpoint.locate(runs.model)), Runtime.choose()
    forward = forward_seconds(subject, runs.context, runtime)
    with tempfile.TemporaryDirectory(dir=runs.folder) as scratch:
        save_rounded(subject, rounded := Path(scratch, "rounded"))
        models: dict[str, dict[str, Any]] = {"4-bit weights": {"model": rounded}}
        models |= {f"`{flags}`": {"model": run.output} for flags, run in runs.by_flags.items()}
        models["A `q8_0` cache"] = {"model": runs.model, "cache_dtype": "q8_0"}
        models["A copy of itself"] = {"model": shutil.copytree(subject.files.folder, Path(scratch, "copy"))}
        for number, (name, given) in enumerate(models.items()):
            os.environ["SURGERY_CACHE"] = f"{scratch}/cache-{number}"
            run = partial(surgery.eval, baseline=runs.model, context=runs.context, speed=False, **given)
            seconds, result = seconds_of(run, runtime)
            shares = {
                "Recall, %": result.recall_kept[-1].share,
                "Reading, %": result.reading and result.reading.share,
            }
            yield {
                "Model": name,
                "Worst KL": result.worst_kl,
                **{key: share and 100 * share.value for key, share in shares.items()},
                "Verdict": result.verdict.decision,
                "Looks": result.looks,
                "Seconds": seconds,
                "In passes over the context": seconds / forward,
            }


if __name__ == "__main__":
    conversion_benchmark(rows, __doc__)()
