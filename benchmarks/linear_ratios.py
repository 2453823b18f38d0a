"""More value heads than key heads in linear attention, at equal state bytes and at equal key heads.

python benchmarks/linear_ratios.py openai-community/gpt2 --layers 1,3,5 --data TEXT --score OTHER

Every row swaps the same layers, and then has the same fit and distillation. Its facts are the evaluation's,
and their error is paired with the first row's. It does not count what another seed of training would change.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import records
import torch
from experiments import DATA, FOLDER, SCORE, Points

import surgery
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.evaluation.looks import with_probes
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.recall import Answers
from surgery.evaluation.subject import Subject
from surgery.settings.measuring import EvalSettings

SEQ_LEN, SEEDS = 512, range(6)  # each seed has 64 facts
# What the source's heads are divided by for the keys, and the value heads for each key head.
SHAPES = (1, 1), (2, 2), (4, 4), (1, 2), (1, 4)


def scores(model: str, source: str, score: str) -> dict[str, Any]:
    subject, lengths = Subject(Source.locate(model)), {"seq_len": SEQ_LEN, "context": SEQ_LEN}
    asked = {"baseline": source, "data": score, "windows": 8, "speed": False, "rivals": False, **lengths}
    evaluator = prepare_evaluator(subject, EvalSettings.build(asked))
    evaluator = replace(with_probes(evaluator, {SEQ_LEN}, SEEDS, True), chats=[])
    ours, theirs = evaluator.scored(subject, evaluator.run_baseline())
    facts, own = (Answers.of(each.spans, SEQ_LEN) for each in (ours, theirs))
    return {
        "kl": torch.cat([each.kl for each in ours.on_text]).mean().item(),
        "state": subject.architecture.state_bytes(Runtime.choose().dtype_name),
        "lost": (own.log_probability - facts.log_probability).tolist(),
        "right": [int(each.whole.sum()) for each in (facts, own)],
    }


def rows(
    model: str, layers: str, data: str, score: str, budget: tuple[str, str], folder: Path
) -> Iterator[Any]:
    points, heads = (
        Points(folder, model, layers, data, score, budget),
        Source.locate(model).architecture.query_heads,
    )
    text, first = {"data": data, "seq_len": SEQ_LEN, "overwrite": True}, None

    def measure(keys: int, ratio: int) -> dict[str, Any]:
        shape = {"linear_layers": layers, "key_heads": keys, "value_heads": keys * ratio}
        start = surgery.convert(
            model, tokens=budget[0], tune=False, output=points.folder / "start", **shape, **text
        )
        trained = surgery.uptrain(start.output, tokens=budget[1], output=points.folder / "trained", **text)
        return scores(trained.output, model, score) | {"speed": trained.training.tokens_per_second}

    for fewer, ratio in SHAPES:
        found = points.kept([fewer, ratio], partial(measure, heads // fewer, ratio))
        lost = torch.tensor(found["lost"])
        first = lost if first is None else first
        yield {
            "Keys : values": f"1:{ratio}",
            "Key heads": heads // fewer,
            "State, MiB": found["state"] / 2**20,
            "KL": found["kl"],
            f"Facts of {len(lost)} (the source has {found['right'][1]})": found["right"][0],
            "Their log-probability lost": lost.mean().item(),
            "Its error": (lost - first).std().item() / len(lost) ** 0.5 or None,
            "Training, tokens a second": found["speed"],
        }


@click.command(help=__doc__)
@click.argument("model")
@click.option("--layers", required=True, help="Those to swap, by index.")
@DATA
@SCORE
@click.option("--budget", nargs=2, default=("4k", "16k"), help="Tokens to fit on, and to train on.")
@FOLDER
def main(model: str, **options: Any) -> None:
    records.save(rows(model, **options), model)


if __name__ == "__main__":
    main()
