"""Save a sweep's finished points, during the run and then beside the report. No torch."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from surgery.checkpoint.output import SWEEP_POINTS, Output
from surgery.provenance import migrations
from surgery.provenance.inputs import Inputs
from surgery.provenance.unfinished import StateFile
from surgery.results.evaluation import Evaluation

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Finished:
    evaluations: list[Evaluation]  # as it is, then with an FP8 cache
    chosen_layers: list[int] = field(default_factory=list)  # by measurement, from the cheapest
    layer_errors: list[float] = field(default_factory=list)
    seconds: float | None = None
    planned: dict[int, str] = field(default_factory=dict)  # each layer's entry, of a point with a budget
    inputs: list[Inputs] = field(default_factory=list)  # of the stages that made it, which its key hashes


@dataclass(frozen=True)
class _Saved:
    points: dict[str, Finished]


class SweepState:
    def __init__(self, output: Output, afresh: bool) -> None:
        self._folder, self.points = output.unfinished, dict[str, Finished]()
        if afresh:
            self.save(output.unfinished)
            for scratch in filter(Path.is_dir, output.unfinished.iterdir()):
                shutil.rmtree(scratch)
        # An unfinished run's file has all the points that still count, so the report's are then ignored.
        elif folder := next(
            (each for each in (output.unfinished, output.path) if (each / SWEEP_POINTS).is_file()), None
        ):
            self.points = _file(folder).read(migrations.sweep_points).points

    def add(self, key: str, point: Finished) -> None:
        self.points[key] = point
        self.save(self._folder)

    def save(self, folder: Path) -> None:
        _file(folder).write(_Saved(self.points))


def _file(folder: Path) -> StateFile[_Saved]:
    return StateFile(folder / SWEEP_POINTS, FORMAT_VERSION, _Saved, {})
