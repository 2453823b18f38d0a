"""Named tensors that stay in memory while they fit a budget, and go to disk after that."""

from pathlib import Path

import torch
from torch import Tensor

from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors

Key = tuple[str, int]  # a stream's name, and a batch's index


class Activations:
    def __init__(self, folder: Path, budget_bytes: int, device: torch.device) -> None:
        self._folder, self._free_bytes, self._device = folder, budget_bytes, device
        self._held: dict[Key, Tensor] = {}

    def __getitem__(self, key: Key) -> Tensor:
        tensor = self._held[key] if key in self._held else load_tensors(self._path(key))["activations"]
        return tensor.to(self._device)

    def __setitem__(self, key: Key, tensor: Tensor) -> None:
        self._discard(key)
        if tensor.nbytes <= self._free_bytes:
            self._held[key] = tensor.cpu()
            self._free_bytes -= tensor.nbytes
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_tensors({"activations": tensor.cpu()}, self._path(key))

    def pop(self, key: Key) -> Tensor:
        tensor = self[key]
        self._discard(key)
        return tensor

    def _discard(self, key: Key) -> None:
        if key in self._held:
            self._free_bytes += self._held.pop(key).nbytes
        else:
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: Key) -> Path:
        return self._folder / "{}-{}".format(*key)
