"""What pooling costs beside a plain copy: alone, and in a recipe, which also hashes its source.

python benchmarks/streaming.py HuggingFaceTB/SmolLM2-1.7B --groups 8
"""

import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

import click
import records
from processes import SURGERY, measure

from surgery.checkpoint.files import CONFIG
from surgery.checkpoint.source import Source


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True)
@click.option("--repeats", default=5)
def main(model: str, groups: int, repeats: int) -> None:
    source = Source.locate(model)
    files = [source.folder / CONFIG, *source.side_files(), *source.weight_files()]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        output = Path(scratch, "output")
        options = "--groups", groups, "-o", output, "--json"
        copies, conversions, recipes = [], [], []
        (recipe := Path(scratch, "pool.yaml")).write_text("stages: [convert]")
        for _ in range(repeats):
            output.mkdir()
            copies.append(measure("cp", "-rL", *files, output, then_sync=True).seconds)
            shutil.rmtree(output)
            conversions.append(measure(SURGERY, "convert", model, *options, then_sync=True))
            shutil.rmtree(output)
            recipes.append(measure(SURGERY, "run", recipe, model, *options, then_sync=True).seconds)
            shutil.rmtree(output)
    copy, whole = median(copies), median(run.seconds for run in conversions)
    work = median(json.loads(run.stdout)["seconds"] for run in conversions)
    row = {
        "`cp -rL`, s": copy,
        "`convert`, times as long": whole / copy,
        "Without imports": work / copy,
        "In a recipe, with imports": median(recipes) / copy,
        "Peak memory, GiB": max(run.peak_gib for run in conversions),
        "`--help`, s": median(measure(SURGERY, "--help").seconds for _ in range(repeats)),
    }
    records.save([row], model)


if __name__ == "__main__":
    main()
