"""Save the finished layers of a fit, so that an interrupted run can resume after the last of them."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.output import sync
from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.unfinished import StateFile, noted_runtimes
from surgery.checkpoint.writer import save_tensors
from surgery.inference.activations import Activations, Key

FORMAT_VERSION = 1
FIT_STATE = "state.json"


class FitState:
    """Only what the state file lists counts, so a half-written layer is just redone."""

    def __init__(self, folder: Path, identity: dict[str, Any], notes: dict[str, Any], runtime: str) -> None:
        """`notes` are what a resumed run reads before it can know its identity."""
        self._notes, self.runtimes = notes, [runtime]
        self._folder, self._state = folder, StateFile(folder / FIT_STATE, FORMAT_VERSION, identity)
        self.reports: list[dict[str, Any]] = []
        self.ranking: list[dict[str, Any]] | None = None
        self.curve: list[dict[str, Any]] = []

    @property
    def has_saved_layers(self) -> bool:
        return self._state.path.is_file()

    def resume(self) -> None:
        state = self._state.read()
        self.reports, self.ranking = state["reports"], state.get("ranking")
        self.curve = state.get("curve", [])
        self.runtimes = noted_runtimes(state, self.runtimes[-1], "the saved layers")

    def restore(self, activations: Activations, keys: Iterable[Key]) -> None:
        try:
            for layer in range(len(self.reports)):
                self.tensors(layer)
            for key in keys:
                activations[key] = load_tensors(self._stream(len(self.reports), key))["activations"]
        except (SafetensorError, FileNotFoundError) as error:
            raise self._state.damaged(error) from error

    def record(self, tensors: dict[str, Tensor], report: dict[str, Any]) -> None:
        """Store the next layer's new tensors. They count once `save` has followed."""
        if not self.reports:
            self.write()  # an earlier run's layers no longer count
        self._save({name: tensor.cpu() for name, tensor in tensors.items()}, self._layer(len(self.reports)))
        self.reports.append(report)

    def save(self, activations: Activations, keys: list[Key]) -> None:
        """The hidden states after the last recorded layer."""
        finished = len(self.reports)
        for key in keys:
            self._save({"activations": activations[key].cpu()}, self._stream(finished, key))
        self.write()
        for folder in self._folder.glob("hidden-*"):
            if folder.name != f"hidden-{finished}":
                shutil.rmtree(folder)

    def write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._state.write(
            reports=self.reports,
            ranking=self.ranking,
            curve=self.curve,
            runtimes=self.runtimes,
            **self._notes,
        )

    def tensors(self, layer: int) -> dict[str, Tensor]:
        return load_tensors(self._layer(layer))

    def _layer(self, layer: int) -> Path:
        return self._folder / f"layer-{layer}.safetensors"

    def _stream(self, finished_layers: int, key: Key) -> Path:
        return self._folder / f"hidden-{finished_layers}" / "{}-{}.safetensors".format(*key)

    @staticmethod
    def _save(tensors: dict[str, Tensor], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(tensors, path)
        sync(path)
