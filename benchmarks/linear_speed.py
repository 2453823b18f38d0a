"""One attention layer of a model's shape, softmax beside linear, as the context grows. Weights are random.

python benchmarks/linear_speed.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import statistics
from typing import Any

import click
import records
import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig

from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.inference.decoding import cache_bytes
from surgery.modeling.grouped_attention import GroupedAttention
from surgery.modeling.linear_attention import LinearAttention
from surgery.plans.request import resolve
from surgery.settings.convert import ConvertSettings

DECODE_STEPS, PREFILLS = 50, 3


@torch.no_grad()
def measure(layer: nn.Module, hidden: int, context: int, runtime: Runtime) -> dict[str, Any]:
    inputs = torch.randn(1, context, hidden, device=runtime.device, dtype=runtime.dtype)

    def timed(states: torch.Tensor, cache: DynamicCache) -> float:
        started = runtime.clock()
        layer(states, cache=cache)
        return 1000 * (runtime.clock() - started)

    caches = [DynamicCache() for _ in range(PREFILLS)]
    prefill, held = min(timed(inputs, cache) for cache in caches), cache_bytes(caches[0]) / 2**20
    decode = statistics.median(timed(inputs[:, :1], caches[0]) for _ in range(DECODE_STEPS))
    return {"Context": context, "Prefill, ms": prefill, "Decode, ms": decode, "Holds, MiB": held}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--dtype", default="auto")
def main(model: str, dtype: str) -> None:
    source, runtime = Source.locate(model).architecture, Runtime.choose(dtype=dtype)
    config = PreTrainedConfig(hidden_size=source.hidden, attn_implementation="sdpa")
    heads = {
        "query_heads": source.query_heads,
        "kv_heads": source.stock_shape.kv_heads,
        "head_dim": source.head_dim,
    }
    layers = {
        "softmax": GroupedAttention(
            config,
            0,
            **heads,
            bias=False,
            scaling=source.head_dim**-0.5,
            attention_dropout=0,
            output_dropout=0,
        ),
        "gated-delta": LinearAttention(
            source.hidden, 0, resolve(source, ConvertSettings(linear_layers="0")).converted.shapes[0]
        ),
    }
    rows = (
        {"Layer": name}
        | measure(layer.to(runtime.device, runtime.dtype).eval(), source.hidden, context, runtime)
        for name, layer in layers.items()
        for context in (1024, 4096, 16_384)
    )
    records.save(rows, model)


if __name__ == "__main__":
    main()
