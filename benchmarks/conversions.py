"""Run `surgery convert` once for each set of flags, and keep its output with what it cost."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import records
from processes import SURGERY, measure

FOLDER = "out/conversions"
REUSE = (
    "Conversions and their results are kept in --folder and reused, so delete it after a change to a method."
)
GENERATING = "Generating", "Answering"  # the progress lines of the steps that hold the whole model


@dataclass(frozen=True)
class Converted:
    output: str
    seconds: float
    peak_gib: float
    peak_without_generating_gib: float
    result: dict[str, Any]


def folder_of(parent: Path, model: str, context: int) -> Path:
    folder = parent / f"{Path(model).name}-{context}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def convert_command(model: str, flags: str, context: int, output: Path | str) -> list[object]:
    return [
        SURGERY,
        "convert",
        model,
        *shlex.split(flags),
        "--context",
        context,
        "-o",
        output,
        "--overwrite",
        "--json",
    ]


def converted(model: str, flags: str, context: int, folder: Path) -> Converted:
    """Each starts with an empty cache, so that its text and its search are always counted."""
    output = folder / re.sub(r"\W+", "-", flags).strip("-")
    if not (kept := output.with_suffix(".cost.json")).exists():
        command = convert_command(model, flags, context, output)
        with tempfile.TemporaryDirectory(dir=folder) as cache, patch.dict(os.environ, SURGERY_CACHE=cache):
            run = measure(*command, quiet=False)
        blockwise = max(peak for line, peak in run.peaks if not line.startswith(GENERATING))
        figures = run.seconds, run.peak_gib, blockwise
        kept.write_text(json.dumps(asdict(Converted(str(output), *figures, json.loads(run.stdout)))))
    return Converted(**json.loads(kept.read_bytes()))


@dataclass(frozen=True)
class Runs:
    """Conversions of one model, by their flags."""

    model: str
    context: int
    folder: Path
    by_flags: dict[str, Converted]

    @property
    def scoring(self) -> dict[str, Any]:
        """For `surgery.eval`. In float32, so that machines agree."""
        lengths = {"context": self.context, "recall_lengths": [self.context]}
        return {"baseline": self.model, "dtype": "float32", **lengths}


def conversion_benchmark(
    rows: Callable[..., Iterable[dict[str, Any]]], description: str | None
) -> click.Command:
    """The command that makes the conversions and saves their `rows`, which also takes any added options."""

    @click.command(help=description, epilog=REUSE, context_settings={"ignore_unknown_options": True})
    @click.argument("model")
    @click.argument("conversions", nargs=-1, required=True)
    @click.option("--context", default=4096)
    @click.option("--folder", default=FOLDER, type=click.Path(path_type=Path))
    def main(model: str, conversions: tuple[str, ...], context: int, folder: Path, **options: Any) -> None:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does
        folder = folder_of(folder, model, context)
        # All before torch is imported here, which would add to their peaks.
        by_flags = {flags: converted(model, flags, context, folder) for flags in conversions}
        records.save(rows(Runs(model, context, folder, by_flags), **options), model)

    return main
