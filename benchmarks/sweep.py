"""A sweep of pooled points, beside a `convert` and an `eval` for each, on the same text.

python benchmarks/sweep.py openai-community/gpt2 --groups 6 --groups 4 --groups 1 --score wiki.test.raw
"""

import tempfile
from pathlib import Path

import click
import records
from processes import SURGERY, measure


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, multiple=True, required=True)
@click.option("--score", required=True)
def main(model: str, groups: tuple[int, ...], score: str) -> None:
    scoring = "--windows", 2, "--seq-len", 512, "--no-speed", "--no-recall", "--prompt", "Once upon a time"
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        recipe, apart = Path(scratch, "sweep.yaml"), 0.0
        recipe.write_text(f"grid: {{groups: {list(groups)}}}", encoding="utf-8")
        flags = "--recipe", recipe, "--eval-data", score, "--no-fp8", "-o", Path(scratch, "sweep")
        together = measure(SURGERY, "sweep", model, *flags, *scoring).seconds
        for count in groups:
            point = Path(scratch, str(count))
            apart += measure(SURGERY, "convert", model, "--groups", count, "-o", point).seconds
            apart += measure(SURGERY, "eval", point, "--baseline", model, "--data", score, *scoring).seconds
    records.save(
        [{"Points": len(groups), "Sweep, s": together, "Apart, s": apart, "Ratio": together / apart}], model
    )


if __name__ == "__main__":
    main()
