"""Simulate an engine's rounded cache on any hardware: entries are rounded, and kept in the model's dtype."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from surgery.architecture.cache_types import FP8, CacheType
from surgery.errors import SurgeryError
from surgery.inference.decoding import attention_wrapped
from surgery.modeling.grouped_attention import CACHE_NAMES

E4M3 = torch.float8_e4m3fn
GGML_ROTATION = 64  # the least that llama.cpp rotates, and what it rotates of a value
Rounding = Callable[[Tensor], Tensor]


def to_fp8(numbers: Tensor) -> Tensor:
    """With a scale of 1, which the engines use unless the checkpoint has others."""
    largest = torch.finfo(E4M3).max
    exact = numbers.cpu() if numbers.is_mps else numbers  # MPS has no FP8
    return exact.clamp(-largest, largest).to(E4M3).float().to(numbers)


def to_int8(numbers: Tensor) -> Tensor:
    """Along the last dimension, the largest number in size takes step 127."""
    step = numbers.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20) / 127
    return (numbers / step).round() * step


def to_q4(numbers: Tensor) -> Tensor:
    """ggml's q4_0: 16 even steps, and the largest number in size takes the lowest."""
    low, high = numbers.aminmax(dim=-1, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    step = step.masked_fill(step == 0, 1)
    return (numbers / step).round().clamp(max=7) * step


def to_int4(numbers: Tensor) -> Tensor:
    """vLLM's: 16 even steps from the least number to the largest, moved so that one is 0."""
    low, high = numbers.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-20)
    zero = (-low / step).round().clamp(0, 15)
    return ((numbers / step + zero).round().clamp(0, 15) - zero) * step


@cache
def _hadamard(size: int, device: torch.device, signed: bool) -> Tensor:
    """Sylvester's. With `signed`, each dimension is first given a fixed random sign."""
    rows = torch.tensor(
        [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    )
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (rows * signs if signed else rows).to(device) / size**0.5


def rounded_entries(
    cached: Tensor, kind: CacheType, is_value: bool = False, is_latent: bool = False
) -> Tensor:
    """Both engines spread a head's outliers by a Hadamard rotation, but not for every cache or size."""
    if not kind.scale_bytes:
        return to_fp8(cached)
    width, by_token = cached.shape[-1], kind.block is None
    size = width & -width  # the largest power of two that divides it
    if by_token:
        rounding, size = (to_int8, 1) if kind.bits == 8 else (to_int4, size)
    else:
        rounding = to_int8 if kind.bits == 8 else to_q4
        size = 1 if is_latent or size < GGML_ROTATION else GGML_ROTATION if is_value else size
    rotation = _hadamard(size, cached.device, by_token)
    with torch.autocast(cached.device.type, enabled=False):
        rotated = (cached.float().unflatten(-1, (-1, size)) @ rotation).flatten(-2)
        blocks = rounding(rotated.unflatten(-1, (-1, math.gcd(width, kind.block or width)))).flatten(-2)
        return (blocks.unflatten(-1, (-1, size)) @ rotation.T).flatten(-2).to(cached)


def _passing_gradients(rounding: Rounding, exact: Tensor) -> Tensor:
    """They pass as if nothing were rounded."""
    rounded = rounding(exact.detach()) if exact.numel() else exact
    return rounded + (exact - exact.detach()) if exact.requires_grad else rounded


class _RoundingCache:
    def __init__(self, cache: Any, kind: CacheType, is_latent: bool) -> None:
        self._cache = DynamicCache() if cache is None else cache
        self._roundings = [
            partial(rounded_entries, kind=kind, is_value=each, is_latent=is_latent) for each in (False, True)
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, *where: Any, **more: Any) -> tuple[Tensor, Tensor]:
        return self._cache.update(*map(_passing_gradients, self._roundings, (keys, values)), *where, **more)


def _with_fp8_queries(attend: Any, module: Any, query: Tensor, *others: Any, **options: Any) -> Any:
    rounded = _passing_gradients(to_fp8, query) if hasattr(module, "layer_idx") else query
    return attend(module, rounded, *others, **options)


@contextmanager
def rounded_cache(modules: Iterable[nn.Module], kind: CacheType | None) -> Iterator[None]:
    """Rounds what those attention modules cache, or would cache. With vLLM's FP8, their queries too."""

    def wrap(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert kind is not None
        if not (names := kwargs.keys() & CACHE_NAMES):
            raise SurgeryError(
                f"{type(module).__name__} passes its cache in a way that cannot be rounded. Add --no-rivals."
            )
        is_latent = hasattr(module, "latent_proj") or hasattr(module, "kv_a_proj_with_mqa")
        return args, kwargs | {name: _RoundingCache(kwargs[name], kind, is_latent) for name in names}

    kernels = set()
    with ExitStack() as hooks:
        for module in modules if kind else []:
            hooks.enter_context(module.register_forward_pre_hook(wrap, with_kwargs=True))
            kernels.add(getattr(getattr(module, "config", None), "_attn_implementation", None))
        for kernel in kernels.intersection(ALL_ATTENTION_FUNCTIONS) if kind == FP8 else ():
            hooks.enter_context(attention_wrapped(str(kernel), _with_fp8_queries))
        yield
