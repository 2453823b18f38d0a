"""Group T5 from each start and uptrain it, on its own pre-training task: filling in spans cut from text.

python benchmarks/t5.py google-t5/t5-small --groups 2 --data wiki.valid.raw --score wiki.test.raw
"""

import json
import random
import tempfile
from pathlib import Path

import click
import records

import surgery

WORDS, SPAN, SPAN_EVERY = 80, 3, 20  # so 15% is cut, as in Raffel et al. (2020)


def write_pairs(text: str, path: Path) -> Path:
    words, draw = Path(text).read_text(encoding="utf-8").split(), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, len(words) - WORDS, WORDS):
            source, target = [], []
            for span, first in enumerate(range(start, start + WORDS, SPAN_EVERY)):
                cut, sentinel = first + draw.randrange(1, SPAN_EVERY - SPAN), f"<extra_id_{span}>"
                source += [*words[first:cut], sentinel, *words[cut + SPAN : first + SPAN_EVERY]]
                target += [sentinel, *words[cut : cut + SPAN]]
            print(json.dumps({"source": " ".join(source), "target": " ".join(target)}), file=file)
    return path


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True)
@click.option("--data", required=True)
@click.option("--score", required=True, help="Text to score, which must not be --data.")
@click.option("--tokens", default="64k")
def main(model: str, groups: int, data: str, score: str, tokens: str) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        train, test = (
            write_pairs(data, Path(scratch, "train.jsonl")),
            write_pairs(score, Path(scratch, "test.jsonl")),
        )

        rows = []

        def report(name: str, folder: str) -> None:
            result = surgery.eval(folder, baseline=model, data=test, windows=64, speed=False, dtype="float32")
            rows.append(
                {
                    "Start": name,
                    "KL": result.kl,
                    "Perplexity": result.model.perplexity,
                    "The source's": result.baseline.perplexity,
                }
            )

        for method in ("mean", "first", "random"):
            report(
                method,
                surgery.convert(model, groups=groups, method=method, output=Path(scratch, method)).output,
            )
        trained = surgery.uptrain(
            Path(scratch, "mean"), data=train, tokens=tokens, output=Path(scratch, "trained")
        )
        report(f"mean, then {tokens} tokens", trained.output)
    records.save(rows, model)


if __name__ == "__main__":
    main()
