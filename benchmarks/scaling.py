"""How time and memory grow with ten times the layers, or ten times the text. The models are random.

python benchmarks/scaling.py --data wiki.valid.raw
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import records
from processes import SURGERY, measure

WIDE, NARROW = ["--heads", 8], ["--heads", 4, "--head-dim", 64, "--vocabulary", 512]


@click.command(help=__doc__)
@click.option("--data", required=True)
def main(data: str) -> None:
    fit = ["convert", "--groups", 2, "--method", "fit", "--data", data, "--seq-len", 512, "--tokens"]
    uptrain = ["uptrain", "--objective", "lm", "--data", data, "--seq-len", 512, "--tokens"]
    cases = {
        "mean, 20 and 200 layers": [(WIDE, layers, ["convert", "--groups", 2]) for layers in (20, 200)],
        "fit, 2 and 20 layers": [(NARROW, layers, [*fit, "8k"]) for layers in (2, 20)],
        "fit, 8k and 80k tokens": [(NARROW, 2, [*fit, tokens]) for tokens in ("8k", "80k")],
        "uptrain, 8k and 80k tokens": [(NARROW, 2, [*uptrain, tokens]) for tokens in ("8k", "80k")],
    }
    rows = []
    for name, pair in cases.items():
        figures = []
        for shape, layers, command in pair:
            with tempfile.TemporaryDirectory(dir=".") as scratch:
                model, writer = Path(scratch, "model"), Path(__file__).with_name("synthetic.py")
                measure(sys.executable, writer, model, "--layers", layers, *shape)
                run = measure(SURGERY, *command, model, "-o", Path(scratch, "output"), "--json")
                figures.append((json.loads(run.stdout)["seconds"], run.peak_gib))
        (time, memory), (more_time, more_memory) = figures
        rows.append(
            {
                "Runs": name,
                "Times as long": more_time / time,
                "Peak, GiB": memory,
                "Peak of the larger, GiB": more_memory,
            }
        )
    records.save(rows)


if __name__ == "__main__":
    main()
