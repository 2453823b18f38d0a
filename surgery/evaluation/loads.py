"""Speed and memory across contexts and batch sizes. Running out of memory at one of them is a result."""

import gc
from bisect import bisect_left
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from surgery.architecture.cache_size import CacheSize
from surgery.architecture.model import Architecture
from surgery.common.runtime import Runtime, is_out_of_memory
from surgery.evaluation.speed import measure_speed
from surgery.inference.decoding import advance
from surgery.inference.reserved_cache import reserved_cache
from surgery.results.evaluation import Load


@dataclass(frozen=True)
class LoadTimer:
    model: Any
    size: CacheSize
    runtime: Runtime
    text: Tensor  # repeated to fill a context

    def empty_cache(self, context: int) -> Any:
        """Its full layers are written in place, like an engine's."""
        return reserved_cache(self.model.config, context, windows_too=False)

    def load(self, context: int, batch_size: int) -> Load:
        def step(tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
            return advance(self.model, tokens, self.empty_cache(context) if cache is None else cache)

        self._release()
        # The host would swap or be killed rather than raise, and it builds a GPU's batch too.
        if batch_size * self.size.at(context) > self.runtime.free_memory_of_all():
            return Load(context, batch_size, out_of_memory=True)
        for device in self._gpus:
            torch.cuda.reset_peak_memory_stats(device)
        try:
            speed = measure_speed(step, self._tokens(context).repeat(batch_size, 1), self.runtime)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return Load(context, batch_size, out_of_memory=True)
        peak = sum(map(torch.cuda.max_memory_allocated, self._gpus))
        return Load(context, batch_size, **speed, peak_memory_bytes=peak or None)

    def largest_batch(self, context: int) -> int:
        """The largest that can decode with a full cache. One sequence is prefilled and then copied."""
        tokens = self._tokens(context)

        def overflows(batch_size: int) -> bool:
            self._release()
            try:
                _, cache = advance(self.model, tokens[:, :-1])
                cache.batch_repeat_interleave(batch_size)
                advance(self.model, tokens[:, -1:].repeat(batch_size, 1), cache)
            except torch.OutOfMemoryError:
                return True
            return False

        room = sum(torch.cuda.mem_get_info(device)[1] for device in self._gpus)
        return bisect_left(range(1, room // self.size.at(context) + 1), True, key=overflows)

    @property
    def _gpus(self) -> set[torch.device]:
        return {weight.device for weight in self.model.parameters() if weight.is_cuda}

    def _tokens(self, context: int) -> Tensor:
        return self.text[torch.arange(context) % len(self.text)][None]

    def _release(self) -> None:
        """A failed attempt's traceback holds its tensors."""
        if self._gpus:
            gc.collect()
            torch.cuda.empty_cache()


def speed_warnings(models: list[Architecture], runtime: Runtime) -> list[str]:
    """Where a GPU's figures would mislead."""
    if runtime.device.type != "cuda":
        return []
    shapes = [shape for model in models for shape in model.shapes]
    warnings = []
    if any(shape.state_bytes(2) and not shape.cached_numbers for shape in shapes) and not find_spec("fla"):
        warnings.append(
            "Without flash-linear-attention, linear layers loop over chunks in Python, so their speed here "
            "is far below an engine's. Install it."
        )
    if runtime.dtype == torch.float32 and any(
        0 < s.cached_heads < m.query_heads for m in models for s in m.shapes
    ):
        warnings.append(
            "In float32, torch has no fused CUDA kernel for shared K/V heads, so speed and peak memory "
            "favour multi-head attention. Add --dtype float16 or bfloat16."
        )
    return warnings
