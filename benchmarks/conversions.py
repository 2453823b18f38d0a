"""Run `surgery convert` once for each set of flags, and keep its output with what it cost."""

import json
import os
import re
import shlex
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from processes import SURGERY, measure

FOLDER = "out/conversions"
GENERATING = "Generating", "Answering"  # the progress lines of the steps that hold the whole model


@dataclass(frozen=True)
class Converted:
    output: str
    seconds: float
    estimated_seconds: float
    peak_gib: float
    peak_without_generating_gib: float
    result: dict[str, Any]


def folder_of(parent: Path, model: str, context: int) -> Path:
    folder = parent / f"{Path(model).name}-{context}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def converted(model: str, flags: str, context: int, folder: Path) -> Converted:
    """Each starts with an empty cache, so that its text and its search are always counted."""
    output = folder / re.sub(r"\W+", "-", flags).strip("-")
    if not (kept := output.with_suffix(".cost.json")).exists():
        command = SURGERY, "convert", model, *shlex.split(flags), "--context", context, "-o", output
        with tempfile.TemporaryDirectory(dir=folder) as cache, patch.dict(os.environ, SURGERY_CACHE=cache):
            estimate = json.loads(measure(*command, "--overwrite", "--json", "--dry-run").stdout)["estimate"]
            run = measure(*command, "--overwrite", "--json", quiet=False)
        blockwise = max(peak for line, peak in run.peaks if not line.startswith(GENERATING))
        figures = run.seconds, estimate["seconds"], run.peak_gib, blockwise
        kept.write_text(json.dumps(asdict(Converted(str(output), *figures, json.loads(run.stdout)))))
    return Converted(**json.loads(kept.read_bytes()))
