"""Quality after `surgery convert MODEL FLAGS`, for each set of flags, beside the source with an FP8 cache.

python benchmarks/quality.py openai-community/gpt2 "--groups 4" "--groups 4 --method fit" "--latent-dim 512"

Conversions are kept in --folder and reused, so delete it after a change to a method.
"""

import argparse
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import records
from processes import SURGERY

import surgery

TEXTS = {"KL, manual": None, "KL, code": argparse.__file__}


def rows(model: str, conversions: tuple[str, ...], folder: Path) -> Iterator[dict[str, Any]]:
    models = {"FP8 cache, no conversion": model}
    for flags in conversions:
        output = models[f"`{flags}`"] = str(folder / re.sub(r"\W+", "-", f"{Path(model).name} {flags}"))
        if not Path(output).exists():
            subprocess.run(
                [SURGERY, "convert", model, *shlex.split(flags), "-o", output, "--resume"], check=True
            )
    for name, path in models.items():
        row: dict[str, Any] = {"Conversion": name}
        for column, data in TEXTS.items():
            options: dict[str, Any] = {
                "windows": 2,
                "speed": False,
                "recall": False,
                "chat": False,
                "dtype": "float32",
            }
            result = surgery.eval(path, baseline=model, data=data, fp8_cache=path == model, **options)
            share = result.model.cache_bytes_per_token / result.baseline.cache_bytes_per_token
            row |= {"Cache, %": 50 if path == model else 100 * share, column: result.kl}
        yield row


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("conversions", nargs=-1, required=True)
@click.option("--folder", default="out/quality", type=click.Path(path_type=Path))
def main(model: str, conversions: tuple[str, ...], folder: Path) -> None:
    records.save(rows(model, conversions, folder), model)


if __name__ == "__main__":
    main()
