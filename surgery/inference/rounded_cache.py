"""Simulate an 8-bit or a 4-bit cache on any hardware: entries are rounded, and kept in the model's dtype."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from surgery.errors import SurgeryError
from surgery.modeling.grouped_attention import CACHE_NAMES

FP8 = torch.float8_e4m3fn
Q4_BLOCK = 32
Rounding = Callable[[Tensor], Tensor]


def to_fp8(cached: Tensor) -> Tensor:
    """As in vLLM with calibrated scales: E4M3, with one scale for the tensor."""
    exact = cached.to("cpu" if cached.is_mps else cached.device, torch.float32)  # MPS has no FP8
    scale = exact.abs().amax().clamp(min=1e-20) / torch.finfo(FP8).max
    return ((exact / scale).to(FP8).float() * scale).to(cached)


def to_q4(numbers: Tensor) -> Tensor:
    """llama.cpp's q4_0: each block has 16 even steps, and its largest number in size takes the lowest."""
    blocks = numbers.float().unflatten(-1, (-1, math.gcd(numbers.shape[-1], Q4_BLOCK)))
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    step = step.masked_fill(step == 0, 1)
    return ((blocks / step).round().clamp(max=7) * step).flatten(-2).to(numbers)


def to_rotated_q4(cached: Tensor) -> Tensor:
    """llama.cpp first spreads each head's outliers with a Hadamard rotation."""
    size = cached.shape[-1] & -cached.shape[-1]  # the largest power of two that divides it
    rotation = _hadamard(size, cached.device)
    rotated = (cached.float().unflatten(-1, (-1, size)) @ rotation).flatten(-2)
    return (to_q4(rotated).unflatten(-1, (-1, size)) @ rotation).flatten(-2).to(cached)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's, which is its own inverse."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, device=device) / size**0.5


ROUNDINGS: dict[int, Rounding] = {8: to_fp8, 4: to_rotated_q4}  # by bits


class _RoundingCache:
    def __init__(self, cache: Any, rounding: Rounding) -> None:
        self._cache, self._rounding = DynamicCache() if cache is None else cache, rounding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, *where: Any, **more: Any) -> tuple[Tensor, Tensor]:
        keys, values = (self._rounded(each) if each.numel() else each for each in (keys, values))
        return self._cache.update(keys, values, *where, **more)

    def _rounded(self, cached: Tensor) -> Tensor:
        """Gradients pass as if it were exact."""
        rounded = self._rounding(cached.detach())
        return rounded + (cached - cached.detach()) if cached.requires_grad else rounded


@contextmanager
def rounded_cache(modules: Iterable[nn.Module], bits: int | None) -> Iterator[None]:
    """Rounds what those attention modules cache, or would cache. With no `bits`, nothing is rounded."""

    def wrap(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert bits is not None
        if not (names := kwargs.keys() & CACHE_NAMES):
            raise SurgeryError(
                f"{type(module).__name__} passes its cache in a way that cannot be rounded. Add --no-rivals."
            )
        return args, kwargs | {name: _RoundingCache(kwargs[name], ROUNDINGS[bits]) for name in names}

    with ExitStack() as hooks:
        for module in modules if bits else []:
            hooks.enter_context(module.register_forward_pre_hook(wrap, with_kwargs=True))
        yield
