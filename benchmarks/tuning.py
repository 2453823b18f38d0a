"""What distillation after a fit should do: which weights train, at what rate, and on what text.

python benchmarks/tuning.py openai-community/gpt2 --groups 3 --data wiki.valid.raw

Each row changes one thing from the defaults. Since defaults are chosen by it, it scores no text that any
other benchmark does: the last tenth of --data, which it withholds, and code and a manual that ship in Python.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import click
import records
from experiments import DATA, FOLDER, Points

import surgery
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.common.units import parse_count
from surgery.inference import rates
from surgery.text.generated import generate_sequences
from surgery.text.sources import encoder_of
from surgery.text.spec import TextSpec

SEQ_LEN, FITTED = 512, "8k"
DATA_TEXT, OWN_SAMPLES = "--data", "samples"
# Each has settings of `uptrain`, or a factor on its rate.
VARIANTS: dict[str, dict[str, Any]] = {
    "The fit alone": {"tokens": 0},
    "The defaults": {},
    "Three times the rate": {"factor": 3},
    "A third of the rate": {"factor": 1 / 3},
    "`--train all`": {"train": "all"},
    "`--train lora`": {"train": "lora"},
    "On `--data`": {"data": DATA_TEXT},
    "On the student's own samples": {"data": OWN_SAMPLES},
}


def write_texts(data: str, folder: Path) -> dict[str, Path]:
    prose = Path(data).read_text("utf-8")
    cut = len(prose) * 9 // 10
    texts = {"learnt": prose[:cut], "prose": prose[cut:], "manual": topics["specialnames"]}
    texts["code"] = Path(argparse.__file__).read_text("utf-8")[20_000:]
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    return {name: folder / name for name in texts}


def write_samples(student: Path, tokens: int, path: Path) -> Path:
    source, spec = Source.locate(student), TextSpec(tokens + 2 * SEQ_LEN, SEQ_LEN, SEQ_LEN, 0)
    samples = generate_sequences(source, encoder_of(source), spec, Runtime.choose())
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in samples.tolist()))
    return path


def measure(model: str, fit: Path, texts: dict[str, Path], asked: dict[str, Any]) -> dict[str, Any]:
    scored, started = fit, time.perf_counter()
    if asked.get("data") == OWN_SAMPLES:
        asked["data"] = write_samples(fit, asked["tokens"], fit.with_name("samples.jsonl"))
    elif "data" in asked:
        asked["data"] = texts["learnt"]
    if asked["tokens"]:
        with patch.object(rates, "RATE", rates.RATE * asked.pop("factor", 1)):
            shape = {"seq_len": SEQ_LEN, "eval_every": asked["tokens"]}
            scored = surgery.uptrain(
                fit, output=fit.with_name("trained"), overwrite=True, **shape, **asked
            ).output
    seconds, data = time.perf_counter() - started, [texts[name] for name in ("prose", "manual", "code")]
    shape = {"seq_len": SEQ_LEN, "context": SEQ_LEN, "windows": 12}
    result = surgery.eval(scored, baseline=model, data=data, speed=False, recall=False, rivals=False, **shape)
    return {f"KL, {name}": kl for name, kl in result.kl_by_kind.items()} | {"Seconds": seconds}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True)
@DATA
@click.option("--tokens", default="16k")
@click.option("--rows", default=len(VARIANTS), help="Run only the first so many.")
@FOLDER
def main(model: str, groups: int, data: str, tokens: str, rows: int, folder: Path) -> None:
    points = Points(folder, model, groups, data, tokens)
    texts = write_texts(data, points.folder)
    if not (fit := points.folder / "fit").exists():
        surgery.convert(model, groups=groups, method="fit", tokens=FITTED, tune=False, output=fit)

    def row(name: str) -> dict[str, Any]:
        asked = {"tokens": parse_count(tokens)} | VARIANTS[name]
        return {"Distillation": name} | points.kept(name, partial(measure, model, fit, texts, asked))

    records.save(map(row, list(VARIANTS)[:rows]), model)


if __name__ == "__main__":
    main()
