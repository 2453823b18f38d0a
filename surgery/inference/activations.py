"""Named tensors that stay on the device while they fit a budget, then in memory, and then on disk."""

from pathlib import Path

import torch
from torch import Tensor

from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors

Key = tuple[str, int]  # a stream's name, and a batch's index


class Activations:
    def __init__(self, folder: Path, budget_bytes: int, device: torch.device, device_bytes: int = 0) -> None:
        """`device_bytes` is for a device that is not the CPU."""
        self._folder, self._device = folder, device
        self._free = {"host": budget_bytes, "device": device_bytes}
        self._held: dict[Key, tuple[Tensor, str]] = {}

    def __getitem__(self, key: Key) -> Tensor:
        tensor = self._held[key][0] if key in self._held else load_tensors(self._path(key))["activations"]
        return tensor.to(self._device)

    def __setitem__(self, key: Key, tensor: Tensor) -> None:
        self.discard(key)
        if self.reserve(tensor.nbytes):
            self._held[key] = tensor.to(self._device), "device"
        elif tensor.nbytes <= self._free["host"]:
            self._held[key] = tensor.cpu(), "host"
            self._free["host"] -= tensor.nbytes
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_tensors({"activations": tensor.cpu()}, self._path(key))

    def reserve(self, size: int) -> bool:
        """Takes that many bytes of the device's budget, if it has them."""
        if fits := 0 < size <= self._free["device"]:
            self._free["device"] -= size
        return fits

    def pop(self, key: Key) -> Tensor:
        tensor = self[key]
        self.discard(key)
        return tensor

    def discard(self, key: Key) -> None:
        if key in self._held:
            tensor, place = self._held.pop(key)
            self._free[place] += tensor.nbytes
        else:
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: Key) -> Path:
        return self._folder / "{}-{}".format(*key)
