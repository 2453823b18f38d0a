"""Simulate an FP8 cache on any hardware: entries are rounded, and kept in the model's dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from surgery.architecture.model import Architecture
from surgery.checkpoint.loading import blocks_of
from surgery.modeling.grouped_attention import CACHE_NAMES

FP8 = torch.float8_e4m3fn


def rounded(cached: Tensor) -> Tensor:
    """With one scale for the tensor, as an engine with calibrated scales has."""
    if not cached.numel():
        return cached
    exact = cached.to("cpu" if cached.is_mps else cached.device, torch.float32)  # MPS has no FP8
    scale = exact.abs().amax().clamp(min=1e-20) / torch.finfo(FP8).max
    return ((exact / scale).to(FP8).float() * scale).to(cached)


class _RoundingCache:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def update(self, keys: Tensor, values: Tensor, *where: Any, **more: Any) -> tuple[Tensor, Tensor]:
        pair = rounded(keys), rounded(values)
        return pair if self._cache is None else self._cache.update(*pair, *where, **more)


def round_cache(model: Any, architecture: Architecture) -> None:
    """Applies to every later call, with or without a cache. A fixed state is left alone."""
    for layer, block in enumerate(blocks_of(model, architecture)):
        if architecture.shapes[layer].cached_numbers:
            attention = block.get_submodule(architecture.family.attention)
            attention.register_forward_pre_hook(_wrap_cache, with_kwargs=True)


def _wrap_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not (names := kwargs.keys() & CACHE_NAMES):
        raise RuntimeError("This transformers passes its cache under an unknown name.")
    return args, kwargs | {name: _RoundingCache(kwargs[name]) for name in names}
