"""Save a sweep's finished points, during the run and then beside the report. No torch."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from surgery.checkpoint.output import Output
from surgery.checkpoint.unfinished import StateFile
from surgery.results.evaluation import Evaluation

FORMAT_VERSION = 1
NAME = "points.json"


@dataclass(frozen=True)
class Finished:
    evaluations: list[Evaluation]  # as it is, then with an FP8 cache
    chosen_layers: Annotated[list[int], Field(alias="linear_layers")]  # by measurement, from the cheapest
    layer_errors: list[float]
    seconds: float | None
    planned: dict[int, str] = field(default_factory=dict)  # each layer's entry, of a point with a budget


_FINISHED = TypeAdapter(dict[str, Finished])


class SweepState:
    def __init__(self, output: Output, afresh: bool) -> None:
        self._file = StateFile(output.unfinished / NAME, FORMAT_VERSION, {})
        self.points: dict[str, Finished] = {}
        # An unfinished run's file has all the points that still count, so the report's are then ignored.
        files = (StateFile(folder / NAME, FORMAT_VERSION, {}) for folder in (output.unfinished, output.path))
        if afresh:
            output.unfinished.mkdir(exist_ok=True)
            self.save(output.unfinished)
            for scratch in filter(Path.is_dir, output.unfinished.iterdir()):
                shutil.rmtree(scratch)
        elif saved := next((each for each in files if each.path.is_file()), None):
            try:
                self.points = _FINISHED.validate_python(saved.read()["points"])
            except (KeyError, ValidationError) as error:
                raise saved.damaged(error, "add --overwrite") from error

    @property
    def has_released_points(self) -> bool:
        return any(each.context is None for point in self.points.values() for each in point.evaluations)

    def add(self, key: str, point: Finished) -> None:
        self.points[key] = point
        self._file.path.parent.mkdir(exist_ok=True)
        self.save(self._file.path.parent)

    def save(self, folder: Path) -> None:
        StateFile(folder / NAME, FORMAT_VERSION, {}).write(
            points=_FINISHED.dump_python(self.points, mode="json", by_alias=True)
        )
