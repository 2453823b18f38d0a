"""The GQA paper's two experiments, small: how a start matters, and quality against uptraining tokens.

python benchmarks/paper.py openai-community/gpt2 --groups 4 --data wiki.valid.raw --score wiki.test.raw

Every point is a whole run with its own schedule. Finished points are kept, so a killed run goes on.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import click
import records

import surgery
from surgery.common.units import parse_count

METHODS = "mean", "first", "random", "fit"


class Points:
    def __init__(
        self, model: str, data: str, score: str, objective: str, seq_len: int, fit_tokens: int, folder: Path
    ) -> None:
        self._model, self._data, self._score, self._folder = model, data, score, folder
        self._objective, self._seq_len, self._fit_tokens = objective, seq_len, fit_tokens
        self._path = folder / "points.json"
        self._setup = [model, data, score, objective, seq_len, fit_tokens]
        saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        if saved and saved["setup"] != self._setup:
            raise click.ClickException(f"{folder} holds another experiment. Choose another --folder.")
        self._points: dict[str, dict[str, float]] = saved.get("points", {})

    def row(self, method: str, groups: int, tokens: int) -> dict[str, Any]:
        name = f"{method}, {groups} K/V heads, {tokens} tokens"
        if name not in self._points:
            self._points[name] = self._measure(method, groups, tokens)
            self._path.write_text(json.dumps({"setup": self._setup, "points": self._points}, indent=2))
        point = self._points[name]
        start = f"{method}, {groups} K/V heads"
        return {"Start": start, "Tokens": tokens, "KL": point["kl"], "Perplexity": point["perplexity"]}

    def _measure(self, method: str, groups: int, tokens: int) -> dict[str, float]:
        model, trained = self._folder / f"{method}-{groups}", self._folder / "trained"
        if not model.exists():
            text = {"data": self._data, "tokens": self._fit_tokens, "seq_len": self._seq_len}
            options = text if method == "fit" else {}
            surgery.convert(self._model, groups=groups, method=method, output=model, resume=True, **options)
        if tokens:
            shape = {"tokens": tokens, "seq_len": self._seq_len, "eval_every": tokens}
            surgery.uptrain(
                model, objective=self._objective, data=self._data, output=trained, overwrite=True, **shape
            )
        scored = trained if tokens else model
        scoring = {"data": self._score, "seq_len": self._seq_len, "dtype": "float32"}
        result = surgery.eval(scored, baseline=self._model, speed=False, recall=False, **scoring)
        shutil.rmtree(trained, ignore_errors=True)
        return {"kl": result.kl, "perplexity": result.model.perplexity}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True, help="For GQA. MQA is run beside it.")
@click.option("--data", required=True)
@click.option("--score", required=True, help="Text to score, which must not be --data.")
@click.option("--objective", type=click.Choice(["lm", "distill"]), default="lm", help="The paper's is lm.")
@click.option("--budgets", default="4k,16k,32k", help="The middle one compares starts, and calibrates fit.")
@click.option("--seq-len", default=512)
@click.option("--folder", default="out/paper", type=click.Path(path_type=Path))
def main(
    model: str, groups: int, data: str, score: str, objective: str, budgets: str, seq_len: int, folder: Path
) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    tokens = [0, *map(parse_count, budgets.split(","))]
    middle = tokens[len(tokens) // 2]
    points = Points(model, data, score, objective, seq_len, middle, folder)
    starts = [(method, 1, budget) for method in METHODS for budget in (0, middle)]  # on MQA, as in the paper
    curves = [("mean", heads, budget) for heads in (groups, 1) for budget in tokens]
    records.save((points.row(*point) for point in dict.fromkeys(curves + starts)), model)


if __name__ == "__main__":
    main()
