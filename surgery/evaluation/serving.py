"""What a model costs to serve: the bytes in its live cache, and its prefill and decode speed."""

import inspect
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.runtime import Runtime

DECODE_STEPS = 32
PREFILL_REPEATS = 5
PREFILL_PATIENCE_SECONDS = 3.0


@dataclass(frozen=True)
class Speed:
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


@torch.no_grad()
def advance(model: PreTrainedModel, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """Feed [batch, n] tokens. Returns the next token's logits and the grown cache."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(tokens.to(model.device), use_cache=True, logits_to_keep=1, **{name: cache})
    return output.logits[:, -1], output[name]


def cache_bytes(cache: Any) -> int:
    """Every floating-point tensor that the cache's layers hold, whatever it is called."""
    held = [value for layer in cache.layers for value in vars(layer).values()]
    return sum(value.nbytes for value in held if isinstance(value, Tensor) and value.is_floating_point())


def measure_cache(model: PreTrainedModel) -> tuple[int, int]:
    """One sequence's growth for each token, below any sliding window, and its fixed part."""
    token = torch.zeros(1, 1, dtype=torch.long)
    _, cache = advance(model, token)
    first = cache_bytes(cache)
    growth = cache_bytes(advance(model, token, cache)[1]) - first
    return growth, first - growth


def measure_speed(model: PreTrainedModel, tokens: Tensor, runtime: Runtime) -> Speed:
    """Prefill most of [batch, length] `tokens` and decode the rest. Both are medians, after a warm-up."""
    steps = min(DECODE_STEPS, tokens.shape[1] // 2)
    prompt, continuation = tokens[:, :-steps], tokens[:, -steps:].to(model.device)
    advance(model, continuation[:, :1], advance(model, prompt[:, :DECODE_STEPS])[1])

    prefill: list[float] = []
    while len(prefill) < PREFILL_REPEATS and sum(prefill) < PREFILL_PATIENCE_SECONDS:
        cache, started = None, runtime.clock()
        _, cache = advance(model, prompt)
        prefill.append(runtime.clock() - started)
    decode = []
    for token in continuation.split(1, dim=1):
        started = runtime.clock()
        _, cache = advance(model, token, cache)
        decode.append(runtime.clock() - started)
    return Speed(prompt.numel() / statistics.median_low(prefill), len(tokens) / statistics.median(decode))
