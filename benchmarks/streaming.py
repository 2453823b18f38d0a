"""What `convert --method mean` costs beside a plain copy.

python benchmarks/streaming.py HuggingFaceTB/SmolLM2-1.7B --groups 8
"""

import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

import click
from processes import SURGERY, measure

from surgery.checkpoint.source import CONFIG, Source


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
        copies, conversions = [], []
        for _ in range(repeats):
            output.mkdir()
            copies.append(measure("cp", "-rL", *files, output, then_sync=True).seconds)
            shutil.rmtree(output)
            conversions.append(measure(SURGERY, "convert", model, *options, then_sync=True))
            shutil.rmtree(output)
    copy, whole = median(copies), median(run.seconds for run in conversions)
    work = median(json.loads(run.stdout)["seconds"] for run in conversions)
    print(f"cp -rL and sync:  {copy:.2f} s ({min(copies):.2f} to {max(copies):.2f})")
    print(f"whole process:    {whole:.2f} s, {whole / copy:.2f}x")
    print(f"without imports:  {work:.2f} s, {work / copy:.2f}x")
    print(f"peak memory:      {max(run.peak_gib for run in conversions):.2f} GiB")
    print(f"surgery --help:   {median(measure(SURGERY, '--help').seconds for _ in range(repeats)):.3f} s")


if __name__ == "__main__":
    main()
