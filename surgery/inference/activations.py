"""Named tensors that stay on the device while they fit a budget, then in memory, and then on disk."""

from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor

from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.runtime import Runtime

Key = tuple[str, int]  # a stream's name, and a batch's index


ACTIVATION_SHARE_OF_RAM = ACTIVATION_SHARE_OF_DEVICE = 1 / 3
MOST_ACTIVATIONS_ON_CPU = 2**31  # beside a CPU's arithmetic, reading the rest from files takes little time


def activation_budget(runtime: Runtime) -> int:
    share = int(ACTIVATION_SHARE_OF_RAM * psutil.virtual_memory().available)
    return min(share, MOST_ACTIVATIONS_ON_CPU) if runtime.device.type == "cpu" else share


def device_budget(runtime: Runtime) -> int:
    if runtime.device.type in ("cpu", "mps"):  # MPS shares the host's memory
        return 0
    return int(ACTIVATION_SHARE_OF_DEVICE * runtime.free_memory())


class Activations:
    def __init__(self, folder: Path, budget_bytes: int, device: torch.device, device_bytes: int = 0) -> None:
        """`device_bytes` is for a device that is not the CPU."""
        self._folder, self._device = folder, device
        self._free = {"host": budget_bytes, "device": device_bytes}
        self._held: dict[Key, tuple[Tensor, str]] = {}

    @classmethod
    def within_budget(cls, folder: Path, runtime: Runtime) -> Self:
        return cls(folder, activation_budget(runtime), runtime.device, device_budget(runtime))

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
