"""What `convert --method mean` costs beside a plain copy, and whether its memory grows with depth.

python benchmarks/streaming.py HuggingFaceTB/SmolLM2-1.7B --groups 8
"""

import json
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import click
from processes import SURGERY, measure

from surgery.checkpoint.source import CONFIG, Source
from surgery.documents import write_json


def write_twice_as_deep(source: Source, folder: Path) -> None:
    from surgery.checkpoint.reader import TensorReader
    from surgery.checkpoint.writer import ShardWriter

    reader, architecture = TensorReader(source), source.architecture
    folder.mkdir()
    with ShardWriter(folder) as writer:
        for name in reader.names(None):
            writer.add(name, reader.read(name))
        for layer in range(2 * architecture.layers):
            original = layer % architecture.layers
            for name in reader.names(original):
                suffix = name.removeprefix(architecture.block_prefix(original))
                writer.add(architecture.block_prefix(layer) + suffix, reader.read(name))
    depth_key = architecture.family.aliases.get("num_hidden_layers", "num_hidden_layers")
    write_json(folder / CONFIG, architecture.config | {depth_key: 2 * architecture.layers})


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True)
@click.option("--repeats", default=5)
def main(model: str, groups: int, repeats: int) -> None:
    source = Source.locate(model)
    files = [source.folder / CONFIG, *source.side_files(), *source.weight_files()]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        output, deeper = Path(scratch, "output"), Path(scratch, "deeper")
        options = "--groups", groups, "-o", output, "--json"
        copies, conversions = [], []
        for _ in range(repeats):
            output.mkdir()
            copies.append(measure("cp", "-rL", *files, output, then_sync=True).seconds)
            shutil.rmtree(output)
            conversions.append(measure(SURGERY, "convert", model, *options, then_sync=True))
            shutil.rmtree(output)
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_twice_as_deep, source, deeper).result()
        deep = measure(SURGERY, "convert", deeper, *options)
    copy, whole = median(copies), median(run.seconds for run in conversions)
    work = median(json.loads(run.stdout)["seconds"] for run in conversions)
    print(f"cp -rL and sync:  {copy:.2f} s ({min(copies):.2f} to {max(copies):.2f})")
    print(f"whole process:    {whole:.2f} s, {whole / copy:.2f}x")
    print(f"without imports:  {work:.2f} s, {work / copy:.2f}x")
    print(f"peak memory:      {max(run.peak_gib for run in conversions):.2f} GiB")
    print(f"twice as deep:    {deep.peak_gib:.2f} GiB")
    print(f"surgery --help:   {median(measure(SURGERY, '--help').seconds for _ in range(repeats)):.3f} s")


if __name__ == "__main__":
    main()
