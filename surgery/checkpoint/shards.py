"""One file of weights, safetensors or pickled, read a tensor at a time."""

import json
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surgery.errors import SurgeryError, first_line

REMAP_BYTES = 64 * 2**20
UNQUANTISED = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class SafetensorsShard:
    def __init__(self, path: Path) -> None:
        try:
            # A memory map would keep every page that was read resident.
            self._file = safe_open(path, framework="pt", backend="pread")
        except SafetensorError as error:
            raise SurgeryError(f"{path} is truncated or damaged ({error}). Download it again.") from error
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._path, self._start = path, file.tell()
        self.shapes = {key: tuple(self._header[key]["shape"]) for key in self._file.offset_keys()}
        self.quantised = {key for key in self.shapes if self._header[key]["dtype"] not in UNQUANTISED}

    def read(self, key: str) -> Tensor:
        """numpy asks for huge pages. safetensors' buffers take four times as long to fault in as to fill."""
        if key in self.quantised:
            return self._file.get_tensor(key)
        entry, shape = self._header[key], self.shapes[key]
        dtype, offset = UNQUANTISED[entry["dtype"]], self._start + entry["data_offsets"][0]
        numbers = np.fromfile(self._path, f"i{dtype.itemsize}", math.prod(shape), offset=offset)
        return torch.from_numpy(numbers.reshape(shape)).view(dtype)


class PickledShard:
    """The file is mapped again every REMAP_BYTES, which frees the pages that were read."""

    def __init__(self, path: Path) -> None:
        # What torch wrote before 1.6 is no archive, and can only be read whole.
        self._path, self._mappable = path, zipfile.is_zipfile(path)
        self._tensors: dict[str, Tensor] = {}
        self._bytes_read = 0
        tensors = self._load()
        self.shapes = {key: tuple(t.shape) for key, t in tensors.items()}
        self.quantised = {key for key, t in tensors.items() if not t.is_floating_point() or t.itemsize < 2}

    def read(self, key: str) -> Tensor:
        if not self._tensors or (self._mappable and self._bytes_read > REMAP_BYTES):
            self._tensors, self._bytes_read = self._load(), 0
        self._bytes_read += self._tensors[key].nbytes
        return self._tensors[key].detach().clone(memory_format=torch.contiguous_format)

    def release(self) -> None:
        self._tensors = {}

    def _load(self) -> dict[str, Tensor]:
        try:
            tensors = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
        except pickle.UnpicklingError as error:
            raise SurgeryError(
                f"{self._path} is damaged, or holds objects besides tensors, which could run code. "
                "Download it again, or use a copy in safetensors."
            ) from error
        except (RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError) as error:
            raise SurgeryError(
                f"{self._path} is truncated or damaged ({first_line(error)}). Download it again."
            ) from error
        if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
            raise SurgeryError(f"{self._path} holds more than a model's tensors. Save the model alone.")
        return tensors


WeightFile = SafetensorsShard | PickledShard


def open_shard(path: Path) -> WeightFile:
    return (SafetensorsShard if path.suffix == ".safetensors" else PickledShard)(path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, framework="pt", backend="pread") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}
