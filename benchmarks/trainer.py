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
@click.option("--steps", default=6, help="Of one sequence each.")
@click.option("--dtype", "dtypes", multiple=True, default=("float32", "bfloat16"))
def compare(teacher: str, groups: int, data: str, seq_len: int, steps: int, dtypes: tuple[str, ...]) -> None:
    """On the CPU, where resident memory is all the memory there is."""
    records.save((row(teacher, groups, data, seq_len, steps, dtype) for dtype in dtypes), teacher)


def row(teacher: str, groups: int, data: str, seq_len: int, steps: int, dtype: str) -> dict[str, object]:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # the command sets it, so the Trainer gets it too
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        pooled, trained = Path(scratch, "pooled"), Path(scratch, "trained")
        measure(SURGERY, "convert", teacher, "--groups", groups, "-o", pooled)
        shape = "--tokens", steps * seq_len, "--seq-len", seq_len, "--batch-size", 1, "--eval-every", steps
        where = "--device", "cpu", "--dtype", dtype, "-o", trained
        ours = measure(SURGERY, "uptrain", pooled, "--data", data, *shape, *where)
        log = map(json.loads, (trained / "training.jsonl").read_text().splitlines())
        speed = statistics.median([row["tokens_per_second"] for row in log if "loss" in row][WARM_UP_STEPS:])
        theirs = measure(
            sys.executable, __file__, "with-trainer", pooled, teacher, data, seq_len, steps, dtype
        )
    return {
        "Dtype": dtype,
        "Tokens a second": speed,
        "Times the `Trainer`'s": speed / float(theirs.stdout.splitlines()[-1]),
        "Peak, GiB": ours.peak_gib,
        "Share of the `Trainer`'s": ours.peak_gib / theirs.peak_gib,
    }


@main.command(hidden=True)
@click.argument("pooled")
@click.argument("source")
@click.argument("data")
@click.argument("seq_len", type=int)
@click.argument("steps", type=int)
@click.argument("dtype")
def with_trainer(pooled: str, source: str, data: str, seq_len: int, steps: int, dtype: str) -> None:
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
    student = load_model(converted, Runtime.choose("cpu", "float32"))
    teacher = load_model(Source.locate(source), Runtime.choose("cpu", dtype))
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
                wanted = teacher(**inputs, use_cache=False).logits[0].float().log_softmax(dim=-1)
            predicted = model.eval()(**inputs, use_cache=False).logits[0].float().log_softmax(dim=-1)
            return F.kl_div(predicted, wanted, log_target=True, reduction="batchmean")

    arguments = TrainingArguments(
        f"{pooled}-trainer",
        per_device_train_batch_size=1,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=dtype == "bfloat16",
    )
    Distiller(student, arguments, train_dataset=[{"input_ids": sequence} for sequence in sequences]).train()
    print(seq_len / statistics.median(end - start for start, end in pairwise(step_starts[WARM_UP_STEPS:])))


if __name__ == "__main__":
    main()
