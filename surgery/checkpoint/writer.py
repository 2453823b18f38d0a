"""Write tensors to safetensors shards as they come, in bounded memory."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from surgery.checkpoint.files import INDEX, SINGLE_FILE
from surgery.common.disk import sync
from surgery.common.json_yaml import write_json
from surgery.errors import SurgeryError

# safetensors writes a file whole, so this bounds memory: one shard fills while another is written.
SHARD_BYTES = 192 * 2**20


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a computed tensor to the checkpoint's dtype, and refuse one that overflows."""
    if tensor.dtype == dtype:
        return tensor
    stored = tensor.to(dtype)
    if not all(extreme.isfinite() for extreme in stored.aminmax()):
        raise SurgeryError(
            f"{name} is not finite in {dtype}. Check the source's weights, or save it in bfloat16."
        )
    return stored


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # by the umask. safetensors would let only the owner read it
    path.unlink()  # ext4 flushes a file that replaces another before it returns
    try:
        save_file({name: t.contiguous() for name, t in tensors.items()}, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


class ShardWriter:
    """Leaving the context without an error names the shards and writes their index."""

    def __init__(self, folder: Path, stored_name: Callable[[str], str] = str) -> None:
        self._folder, self._stored_name = folder, stored_name
        self._pending: dict[str, Tensor] = {}
        self._shards: list[Path] = []
        self._total_bytes = self._pending_bytes = 0
        # Reading, writing and flushing to disk overlap.
        self._writer, self._flusher = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._flushes: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._flusher, self._writer:
            if error_type is None:
                self._start_shard()
                self._await_write()
                for flush in self._flushes:
                    flush.result()
                self._name_shards()

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._start_shard()
        # Slices of one fused tensor share storage, which safetensors refuses.
        whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        self._pending[self._stored_name(name)] = (
            tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
        )
        self._total_bytes += tensor.nbytes
        self._pending_bytes += tensor.nbytes
        if tensor.nbytes > SHARD_BYTES:  # such as an embedding: never hold two of those
            self._start_shard()
            self._await_write()

    def _start_shard(self) -> None:
        if self._pending:
            self._await_write()
            self._shards.append(self._folder / f"shard-{len(self._shards)}")
            self._last_write = self._writer.submit(self._write, self._pending, self._shards[-1])
            self._pending, self._pending_bytes = {}, 0

    def _await_write(self) -> None:
        if self._last_write is not None:
            self._last_write.result()

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        save_tensors(tensors, path)
        self._flushes.append(self._flusher.submit(sync, path))

    def _name_shards(self) -> None:
        if len(self._shards) == 1:
            self._shards[0].rename(self._folder / SINGLE_FILE)
            return
        weight_map: dict[str, str] = {}
        for number, path in enumerate(self._shards, start=1):
            name = f"model-{number:05d}-of-{len(self._shards):05d}.safetensors"
            with safe_open(path, framework="pt", backend="pread") as shard:
                weight_map |= dict.fromkeys(shard.keys(), name)
            path.rename(self._folder / name)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        write_json(self._folder / INDEX, index)
