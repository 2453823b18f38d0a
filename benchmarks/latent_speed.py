"""Decoding through two random layers of a Llama's shape: its own attention, a latent, and a latent rebuilt.

python benchmarks/latent_speed.py HuggingFaceTB/SmolLM2-1.7B --latent-dim 960
"""

import statistics
from typing import Any

import click
import torch
from transformers import AutoConfig, AutoModel, DynamicCache

from surgery.checkpoint.source import Source
from surgery.evaluation.serving import cache_bytes
from surgery.latent_plan import plan_latent
from surgery.modeling.latent_attention import LatentAttention
from surgery.runtime import Runtime
from surgery.settings import ConvertSettings
from surgery.units import format_bytes

LAYERS = 2


@torch.no_grad()
def measure(model: Any, cached: list[tuple[int, ...]], steps: int, runtime: Runtime) -> tuple[float, int]:
    """Median seconds a step, and the cache's bytes. It starts as noise, in the shapes `cached`."""
    model.to(runtime.device, runtime.dtype).eval()
    cache, seconds = DynamicCache(), []
    for layer in range(LAYERS):
        noise = (torch.randn(shape, device=runtime.device, dtype=runtime.dtype) for shape in cached)
        cache.update(*noise, layer)
    held, tokens = cache_bytes(cache), torch.zeros(cached[0][0], 1, dtype=torch.long, device=runtime.device)
    for _ in range(1 + steps):
        started = runtime.clock()
        model(tokens, past_key_values=cache)
        seconds.append(runtime.clock() - started)
    return statistics.median(seconds[1:]), held


@click.command(help=__doc__)
@click.argument("name")
@click.option("--latent-dim", type=int, required=True)
@click.option("--rope-dim", type=int)
@click.option("--context", default=4096)
@click.option("--batch-size", default=8)
@click.option("--steps", default=5)
@click.option("--dtype", default="auto")
def main(
    name: str, latent_dim: int, rope_dim: int | None, context: int, batch_size: int, steps: int, dtype: str
) -> None:
    source, runtime = Source.locate(name).architecture, Runtime.choose(dtype=dtype)
    shape = plan_latent(source, ConvertSettings(latent_dim=latent_dim, rope_dim=rope_dim))
    model = AutoModel.from_config(AutoConfig.from_pretrained(name, num_hidden_layers=LAYERS))
    cached = [(batch_size, source.kv_heads, context, source.head_dim)] * 2
    timings = {"the source": measure(model, cached, steps, runtime)}

    for index, block in enumerate(model.layers):
        block.self_attn = LatentAttention(source.hidden, index, shape, block.self_attn.scaling)
    cached = [(batch_size, 1, context, width) for width in (shape.latent_dim, shape.rope_dim)]
    timings["latent"] = measure(model, cached, steps, runtime)
    for block in model.layers:
        block.self_attn.absorbed = block.self_attn.rebuilt
    timings["latent, rebuilding K and V"] = measure(model, cached, steps, runtime)

    for kind, (seconds, held) in timings.items():
        ratio = seconds / timings["the source"][0]
        print(f"{kind}: {1000 * seconds:,.0f} ms a step ({ratio:.2f}x), holding {format_bytes(held)}")


if __name__ == "__main__":
    main()
