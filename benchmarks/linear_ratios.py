"""Value-to-key ratios on one budget, with every layer linear: quality, speed, memory, state and gradients.

python benchmarks/linear_ratios.py openai-community/gpt2 --data wiki.valid.raw --score wiki.test.raw

Narrower value heads give each ratio above 1:1 a second row, at the state of 1:1. Finished rows are kept.
"""

import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import click
import records
from processes import SURGERY, measure

import surgery

# A ratio, and what the head size is divided by for the values.
ROWS = ("1:1", 1), ("2:1", 1), ("4:1", 1), ("1:2", 1), ("2:1", 2), ("4:1", 4)


def measure_row(
    model: str, shape: list[Any], data: str, score: str, budget: tuple[str, str], folder: Path
) -> dict[str, float]:
    start, trained, writing = folder / "start", folder / "trained", ["--data", data, "--overwrite", "--json"]
    swap = ["--linear-layers", "100%", *shape, "--tokens", budget[0], "--no-tune"]
    converted = json.loads(measure(SURGERY, "convert", model, *swap, *writing, "-o", start).stdout)
    training = measure(SURGERY, "uptrain", start, "--tokens", budget[1], *writing, "-o", trained)
    scoring = ["--data", score, "--dtype", "float32", "--no-speed", "--no-recall", "--json"]
    scored = json.loads(measure(SURGERY, "eval", trained, *scoring).stdout)["model"]
    log = [json.loads(line) for line in (trained / "training.jsonl").read_text().splitlines()]
    heads = converted["after"]["linear_layers"]["0"]["value_heads"]
    for written in (start, trained):
        shutil.rmtree(written)
    return {
        "perplexity": scored["perplexity"],
        "tokens a second": json.loads(training.stdout)["training"]["tokens_per_second"],
        "peak GiB": training.peak_gib,
        "state bytes": scored["state_bytes"],
        "parameters": scored["parameters"],
        "gradient of a value head": statistics.median(r["grad_norm_v"] for r in log if "loss" in r)
        / heads**0.5,
    }


@click.command(help=__doc__)
@click.argument("model")
@click.option("--data", required=True)
@click.option("--score", required=True, help="Text to score, which must not be --data.")
@click.option("--budget", nargs=2, default=("8k", "16k"), help="Tokens to fit on, and to train on.")
@click.option("--folder", default="out/ratios", type=click.Path(path_type=Path))
def main(model: str, data: str, score: str, budget: tuple[str, str], folder: Path) -> None:
    path, head_dim = folder / "rows.json", surgery.inspect(model).head_dim
    saved = json.loads(path.read_text()) if path.exists() else {}
    rows = saved.setdefault(" ".join([model, data, score, *budget]), {})
    for ratio, narrowing in ROWS:
        name = f"{ratio}, values of size {head_dim // narrowing}"
        if name not in rows:
            shape = ["--value-ratio", ratio, "--value-dim", head_dim // narrowing]
            rows[name] = measure_row(model, shape, data, score, budget, folder)
            path.write_text(json.dumps(saved, indent=2))
    records.save(({"Value : key": name, **row} for name, row in rows.items()), model)


if __name__ == "__main__":
    main()
