"""Where rounded caches and 4-bit weights fall on the verdict's scale, and what the evaluation costs.

python benchmarks/evaluation.py HuggingFaceTB/SmolLM2-135M-Instruct --context 4096

The model with its weights rounded to q4_0 is evaluated beside MODEL, with nothing stored and no speed
figures. On a CPU, times are those of the processor, so other work does not count.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import quality
import records
import torch

import surgery
from surgery.checkpoint.files import Checkpoint
from surgery.common.runtime import Runtime
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.spans import Scored
from surgery.evaluation.subject import Subject
from surgery.inference.rounded_cache import to_q4
from surgery.settings.measuring import EvalSettings


def save_rounded(subject: Subject, folder: Path) -> None:
    model = subject.load(Runtime.choose("cpu", "float32"))
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and weight is not model.get_input_embeddings().weight and "head" not in name:
            weight.copy_(to_q4(weight))
    model.save_pretrained(folder)
    for path in subject.files.side_files():
        shutil.copyfile(path, folder / path.name)


def seconds_of(work: Callable[[], Any], runtime: Runtime) -> tuple[float, Any]:
    clock = time.process_time if runtime.device.type == "cpu" else runtime.clock
    started, result = clock(), work()
    return clock() - started, result


@torch.no_grad()
def bare_seconds(subject: Subject, context: int) -> float:
    """Of transformers' own forward passes and decoding.

    Each is timed once, and counted as often as needed.
    """
    evaluator = prepare_evaluator(subject, EvalSettings.build({"baseline": subject.name, "context": context}))
    runtime = evaluator.runtime
    model = subject.load(runtime)

    def forward(sequences: list[Scored]) -> None:
        for each in sequences:
            model(each.tokens[None].to(runtime.device), use_cache=False, logits_to_keep=each.places - 1)

    decoding, replies = seconds_of(
        lambda: [each.replies(model, subject.name) for each in evaluator.chats], runtime
    )
    shared = [
        *evaluator.texts,
        *evaluator.full_contexts,
        *(turn for each in replies for turn in each.scored()),
    ]
    once = seconds_of(lambda: forward(evaluator.other_probes), runtime)[0]
    return 2 * (
        decoding + once + (1 + len(evaluator.rival_caches)) * seconds_of(lambda: forward(shared), runtime)[0]
    )


@click.command(help=__doc__)
@click.argument("model")
@click.option("--context", default=4096)
def main(model: str, context: int) -> None:
    subject, runtime = Subject.of(Checkpoint.locate(model)), Runtime.choose()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.environ["SURGERY_CACHE"] = f"{scratch}/cache"
        save_rounded(subject, rounded := Path(scratch, "rounded"))
        run = partial(surgery.eval, rounded, baseline=model, context=context, speed=False)
        (whole, result), (quick, _) = seconds_of(run, runtime), seconds_of(partial(run, quick=True), runtime)
    rows = [*quality.reference_rows(result), quality.model_row("4-bit weights", result)]
    records.save(rows, model, "limits")
    cost = {
        "Default, s": whole,
        "Times the bare work": whole / bare_seconds(subject, context),
        "`--quick`, share of that": quick / whole,
    }
    records.save([cost], model)


if __name__ == "__main__":
    main()
