"""The finished layers of a pass, on disk, so that a killed run can go on from the last of them."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from surgery.calibration.activations import Activations, Key, load_tensors
from surgery.checkpoint.output import sync
from surgery.checkpoint.source import read_json, write_json
from surgery.checkpoint.writer import save_tensors
from surgery.errors import SurgeryError

FORMAT_VERSION = 1
STATE = "state.json"


class Journal:
    """Only what state.json lists counts, and it is replaced last, so a half-written layer is just redone."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """`identity` is whatever must be the same for saved layers to belong to this run."""
        self._folder, self._identity = folder, identity
        self.reports: list[dict[str, Any]] = []

    @property
    def has_saved_layers(self) -> bool:
        return (self._folder / STATE).is_file()

    def resume(self) -> None:
        state = read_json(self._folder / STATE)
        if state["format_version"] > FORMAT_VERSION:
            raise SurgeryError(f"{self._folder} was saved by a later version. Upgrade surgery to resume it.")
        differences = [
            f"{key} (was {saved}, is {self._identity.get(key)})"
            for key, saved in state["identity"].items()
            if saved != self._identity.get(key)
        ]
        if differences:
            raise SurgeryError(
                f"The unfinished run in {self._folder} differs in {'; '.join(differences)}. "
                "Repeat its settings, or leave out --resume to start again."
            )
        self.reports = state["reports"]

    def restore(self, activations: Activations, keys: Iterable[Key]) -> None:
        try:
            for layer in range(len(self.reports)):
                self.tensors(layer)
            for key in keys:
                activations[key] = load_tensors(self._stream(len(self.reports), key))["activations"]
        except (SafetensorError, FileNotFoundError) as error:
            raise SurgeryError(
                f"The unfinished run in {self._folder} is damaged ({error}). "
                "To start again, leave out --resume."
            ) from error

    def record(
        self, tensors: dict[str, Tensor], report: dict[str, Any], activations: Activations, keys: list[Key]
    ) -> None:
        """Save the next layer's new tensors, and the hidden states after it."""
        layer = len(self.reports)
        if layer == 0:
            (self._folder / STATE).unlink(missing_ok=True)
        self._save(tensors, self._layer(layer))
        for key in keys:
            self._save({"activations": activations[key].cpu()}, self._stream(layer + 1, key))
        self.reports.append(report)
        draft = self._folder / f"{STATE}.partial"
        write_json(
            draft, {"format_version": FORMAT_VERSION, "identity": self._identity, "reports": self.reports}
        )
        sync(draft)
        draft.replace(self._folder / STATE)
        for folder in self._folder.glob("hidden-*"):
            if folder.name != f"hidden-{layer + 1}":
                shutil.rmtree(folder)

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
