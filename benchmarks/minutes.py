"""Quality against the minutes that a conversion took, by the quick evaluation.

python benchmarks/minutes.py MODEL "--latent-dim 512 --max-time 2m" "--latent-dim 512 --max-time 6m"

Conversions and their results are kept in --folder and reused, so delete it after a change to a method.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import records
from conversions import FOLDER, converted, folder_of
from quality import evaluated


def rows(model: str, conversions: tuple[str, ...], context: int, folder: Path) -> Iterator[dict[str, Any]]:
    runs = {flags: converted(model, flags, context, folder) for flags in conversions}
    settings = {"baseline": model, "context": context, "recall_lengths": [context], "dtype": "float32"}
    for flags, run in runs.items():
        result = evaluated(run.output, Path(f"{run.output}.quick.json"), quick=True, rivals=False, **settings)
        yield {
            "Conversion": f"`{flags}`",
            "Minutes": run.seconds / 60,
            "Tokens": run.result["calibration"]["tokens"],
            "KL, worst kind": max(result.kl_by_kind.values()),
            "Log-probability of facts": result.model.recall[-1].log_probability,
            "The source's": result.baseline.recall[-1].log_probability,
        }


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("conversions", nargs=-1, required=True)
@click.option("--context", default=4096)
@click.option("--folder", default=FOLDER, type=click.Path(path_type=Path))
def main(model: str, conversions: tuple[str, ...], context: int, folder: Path) -> None:
    records.save(rows(model, conversions, context, folder_of(folder, model, context)), model)


if __name__ == "__main__":
    main()
