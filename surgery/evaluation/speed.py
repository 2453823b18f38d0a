"""Time prefill and decoding."""

import statistics
from typing import Any

from torch import Tensor

from surgery.common.runtime import Runtime
from surgery.inference.decoding import Advance

DECODE_STEPS = 32
PREFILL_REPEATS = 5
PREFILL_PATIENCE_SECONDS = 3.0


def measure_speed(step: Advance, tokens: Tensor, runtime: Runtime) -> dict[str, Any]:
    """Prefill most of [batch, length] `tokens` and decode the rest. Both are medians, after a warm-up."""
    steps = min(DECODE_STEPS, tokens.shape[1] // 2)
    prompt, continuation = tokens[:, :-steps], tokens[:, -steps:].to(runtime.device)
    step(continuation[:, :1], step(prompt[:, :DECODE_STEPS], None)[1])

    prefill: list[float] = []
    while len(prefill) < PREFILL_REPEATS and sum(prefill) < PREFILL_PATIENCE_SECONDS:
        cache, started = None, runtime.clock()
        _, cache = step(prompt, None)
        prefill.append(runtime.clock() - started)
    decode = []
    for token in continuation.split(1, dim=1):
        started = runtime.clock()
        _, cache = step(token, cache)
        decode.append(runtime.clock() - started)
    return {
        "prefill_tokens_per_second": prompt.numel() / statistics.median_low(prefill),
        "decode_tokens_per_second": len(tokens) / statistics.median(decode),
    }
