"""Save a fit's text, its shapes and its finished layers, so that an interrupted run can go on."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.work_files import load_work, save_work
from surgery.common.progress import say
from surgery.data.marked import Role
from surgery.inference.runner import Stream
from surgery.provenance.inputs import Inputs
from surgery.provenance.unfinished import FIT_STATE, StateFile, noted_runtimes
from surgery.results.calibration import LayerRank, LayerReport, SearchPoint
from surgery.results.planning import Planning
from surgery.text.batches import Batch, CalibrationText
from surgery.text.fitting import FitText

FORMAT_VERSION = 2
# On a device, a layer takes less time than saving its hidden states would, so they are saved this seldom.
SAVE_EVERY_SECONDS = 300


@dataclass
class FitProgress:
    asked_tokens: int | None = None  # which --max-time chose
    max_time: float | None = None
    text: str = ""  # the hash of the tokens
    plan: dict[int, str] = field(default_factory=dict)  # each layer's entry, once a budget has been met
    planning: Planning | None = None  # how it was found
    ranking: list[LayerRank] = field(default_factory=list)
    curve: list[SearchPoint] = field(default_factory=list)
    reports: list[LayerReport] = field(default_factory=list)  # of the finished layers
    streams_after: int = 0  # the layers that the saved hidden states have passed
    runtimes: list[str] = field(default_factory=list)


class FitState:
    """Only what the state file lists counts, so a half-written layer is just redone."""

    def __init__(self, folder: Path, inputs: Inputs, text: FitText, progress: FitProgress) -> None:
        self._folder, self._text, self.progress = folder, text, progress
        self.file = StateFile(folder / FIT_STATE, FORMAT_VERSION, FitProgress, inputs)
        self._streams_saved = time.perf_counter()

    def resume(self, migrate: Callable[[dict[str, Any]], dict[str, Any]], is_asked: bool) -> None:
        """The saved text takes the place of any that would be generated."""
        now, self.progress = self.progress.runtimes[-1], self.file.read(migrate)
        self.progress.runtimes = noted_runtimes(self.progress.runtimes, now, "the saved layers", is_asked)
        if self._text_path.is_file():
            self._text.whole = CalibrationText(self._text.name, _batches(self._load(self._text_path)))
        if self._text.calibrated.digest[:16] != self.progress.text:
            say("This run's text was not saved, so the layers that are left will be fitted on today's text.")
            self.progress.streams_after = 0

    def restore(self, streams: list[Stream]) -> None:
        for layer in range(len(self.progress.reports)):
            self.tensors(layer)  # a damaged one is refused now
        for stream in streams if self.progress.streams_after else []:
            stream.fill(
                self._load(self._stream(stream, index))["activations"] for index in range(len(stream))
            )

    def add_layer(self, tensors: dict[str, Tensor], report: LayerReport, streams: list[Stream]) -> None:
        if not self.progress.reports:
            self.write()  # an earlier run's layers no longer count
        save_work(tensors, self._folder / f"layer-{report.layer}.safetensors")
        self.progress.reports.append(report)
        if streams[0][0].is_cpu or time.perf_counter() - self._streams_saved > SAVE_EVERY_SECONDS:
            self.progress.streams_after = len(self.progress.reports)
            for stream in streams:
                for index, states in enumerate(stream):
                    save_work({"activations": states}, self._stream(stream, index))
            self._streams_saved = time.perf_counter()
        self.write()
        for folder in self._folder.glob("hidden-*"):
            if folder.name != f"hidden-{self.progress.streams_after}":
                shutil.rmtree(folder)

    def write(self) -> None:
        self.progress.text = self._text.calibrated.digest[:16]
        if not self._text_path.is_file():
            save_work(_tensors(self._text.whole.batches), self._text_path)
        self.file.write(self.progress)

    def tensors(self, layer: int) -> dict[str, Tensor]:
        return self._load(self._folder / f"layer-{layer}.safetensors")

    @property
    def _text_path(self) -> Path:
        return self._folder / f"text-{self.progress.text}.safetensors"

    def _stream(self, stream: Stream, index: int) -> Path:
        return self._folder / f"hidden-{self.progress.streams_after}" / f"{stream.name}-{index}.safetensors"

    def _load(self, path: Path) -> dict[str, Tensor]:
        try:
            return load_work(path)
        except (SafetensorError, FileNotFoundError) as error:
            raise self.file.damaged(error) from error


def _tensors(batches: list[Batch]) -> dict[str, Tensor]:
    tensors = {}
    for index, batch in enumerate(batches):
        parts = [batch.tokens] if batch.kinds is None else [batch.tokens, batch.kinds]
        tensors[f"{index} {batch.role}"] = torch.stack(parts)
        tensors[f"gaps {index}"] = torch.tensor(batch.gaps, dtype=torch.long)
    return tensors


def _batches(tensors: dict[str, Tensor]) -> list[Batch]:
    batches = []
    for index in range(len(tensors) // 2):
        role = next(role for role in get_args(Role) if f"{index} {role}" in tensors)
        (tokens, *kinds), gaps = tensors[f"{index} {role}"], tensors[f"gaps {index}"].tolist()
        batches.append(Batch(tokens, role, kinds[0] if kinds else None, tuple(map(tuple, gaps))))
    return batches
