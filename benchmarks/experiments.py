"""What the experiments that train share: a folder of finished points, so that a killed run goes on."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from surgery.common.digests import fingerprint

FOLDER = click.option(
    "--folder", default="out/experiments", type=Path, help="Delete it after a change to a method."
)
DATA = click.option("--data", required=True, help="Text to learn from.")
SCORE = click.option("--score", required=True, help="Text to score, which must not be --data.")


class Points:
    def __init__(self, parent: Path, model: str, *setup: Any) -> None:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does
        self.folder = parent / f"{Path(model).name}-{fingerprint(model, *setup)}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def kept(self, name: Any, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not (path := self.folder / f"{fingerprint(name)}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())
