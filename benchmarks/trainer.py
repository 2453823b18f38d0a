"""`surgery uptrain` against transformers' Trainer on the same distillation, each in a process of its own.

python benchmarks/trainer.py compare openai-community/gpt2 --groups 4 --data wiki.valid.raw
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import click
import records
from processes import SURGERY, measure

from surgery.data.corpus import Corpus
from surgery.data.rows import Omissions
from surgery.text.sources import encoder_of

WARM_UP_STEPS = 2


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("teacher")
@click.option("--groups", type=int, required=True)
@click.option("--data", required=True)
@click.option("--seq-len", default=1024)
@click.option("--steps", default=10, help="Of one sequence each.")
def compare(teacher: str, groups: int, data: str, seq_len: int, steps: int) -> None:
    """On the CPU in float32, where resident memory is all the memory there is."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # the command sets it, so the Trainer gets it too
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        pooled, trained = Path(scratch, "pooled"), Path(scratch, "trained")
        measure(SURGERY, "convert", teacher, "--groups", groups, "-o", pooled)
        shape = "--tokens", steps * seq_len, "--seq-len", seq_len, "--batch-size", 1, "--eval-every", steps
        ours = measure(
            SURGERY,
            "uptrain",
            pooled,
            "--data",
            data,
            *shape,
            "--device",
            "cpu",
            "--dtype",
            "float32",
            "-o",
            trained,
        )
        log = map(json.loads, (trained / "training.jsonl").read_text().splitlines())
        speed = statistics.median([row["tokens_per_second"] for row in log if "loss" in row][WARM_UP_STEPS:])
        theirs = measure(sys.executable, __file__, "with-trainer", pooled, teacher, data, seq_len, steps)
    their_speed = float(theirs.stdout.splitlines()[-1])
    figures = {"Tokens a second": (speed, their_speed), "Peak memory, GiB": (ours.peak_gib, theirs.peak_gib)}
    rows = (
        {"": name, "`surgery uptrain`": a, "`Trainer`": b, "Ratio": a / b} for name, (a, b) in figures.items()
    )
    records.save(rows, teacher)


@main.command(hidden=True)
@click.argument("pooled")
@click.argument("source")
@click.argument("data")
@click.argument("seq_len", type=int)
@click.argument("steps", type=int)
def with_trainer(pooled: str, source: str, data: str, seq_len: int, steps: int) -> None:
    """Attention trains, dropout is off, and the loss is KL over all of a sequence's logits."""
    import torch
    from torch.nn import functional as F
    from transformers import Trainer, TrainingArguments

    from surgery.checkpoint.loading import load_model
    from surgery.checkpoint.source import Source
    from surgery.common.runtime import Runtime
    from surgery.settings.uptrain import UptrainSettings
    from surgery.training.parts import choose_trained

    converted = Source.locate(pooled)
    student, teacher = (
        load_model(each, Runtime.choose("cpu", "float32")) for each in (converted, Source.locate(source))
    )
    choose_trained(student, converted.architecture, UptrainSettings.build({}))
    encoder, omitted = encoder_of(converted), Omissions()
    sequences = encoder.cut(encoder.joined(Corpus(data).items(omitted), omitted, steps * seq_len), seq_len)
    step_starts = []

    class Distiller(Trainer):
        def compute_loss(
            self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], **_: object
        ) -> torch.Tensor:
            step_starts.append(time.perf_counter())
            with torch.no_grad():
                wanted = teacher(**inputs, use_cache=False).logits[0].log_softmax(dim=-1)
            predicted = model.eval()(**inputs, use_cache=False).logits[0].log_softmax(dim=-1)
            return F.kl_div(predicted, wanted, log_target=True, reduction="batchmean")

    arguments = TrainingArguments(
        f"{pooled}-trainer",
        per_device_train_batch_size=1,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    Distiller(student, arguments, train_dataset=[{"input_ids": sequence} for sequence in sequences]).train()
    print(seq_len / statistics.median(end - start for start, end in pairwise(step_starts[WARM_UP_STEPS:])))


if __name__ == "__main__":
    main()
