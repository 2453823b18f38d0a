"""Tensors that a later run reuses. They are written whole or not at all, and checked when they are read."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_128

from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.disk import replacing


def save_work(tensors: dict[str, Tensor], path: Path) -> None:
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        save_tensors(tensors, draft, {"checksum": _checksum(tensors)})


def load_work(path: Path) -> dict[str, Tensor]:
    with safe_open(path, framework="pt", backend="pread") as file:
        stated = (file.metadata() or {}).get("checksum")
    tensors = load_tensors(path)
    if stated not in (None, _checksum(tensors)):
        raise SafetensorError(f"{path.name} does not match its checksum")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    whole = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        whole.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        if tensor.numel():
            whole.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return whole.hexdigest()
