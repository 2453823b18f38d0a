"""Each kind of decoding at long context, beside the speed-ups that its bytes and its arithmetic predict.

python benchmarks/decoding.py HuggingFaceTB/SmolLM2-1.7B

MODEL gives only a shape, and must be a Llama. Weights and caches are random, and the output head is left out.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click
import records
import torch
from torch.profiler import DeviceType, profile

from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import count_parameters, model_class, model_config
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.inference.decoding import cache_argument
from surgery.inference.reserved_cache import reserved_cache
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_state import StateLayer
from surgery.modeling.window_cache import WindowLayer
from surgery.plans.request import resolve
from surgery.settings.convert import ConvertSettings

REBUILDING = "MLA, rebuilding K and V"


def kinds(source: Architecture) -> dict[str, Architecture]:
    """GQA, MLA and windows by head keep a quarter of the cache. The rest convert half of the layers."""
    rope_dim = min(64, source.head_dim) * source.family.rotary
    latent = {"latent_dim": source.largest_shape.cached_numbers // 4 - rope_dim, "rope_dim": rope_dim}
    shapes = {"GQA": {"keep": 0.25}, "MQA": {"groups": 1}, "MLA": latent, REBUILDING: latent}
    shapes["hybrid"] = {"linear_layers": "50%"}
    shapes["windowed"] = {"window_layers": "50%"}
    kept = ",".join(map(str, range(source.stock_shape.kv_heads * 7 // 32)))
    if kept:
        shapes["windows by head"] = {"layers": f"0-{source.layers - 1}: window 256 global {kept}"}
    converted = {kind: resolve(source, ConvertSettings(**shape)).converted for kind, shape in shapes.items()}
    return {"source": source} | converted


def latent_shape(model: Architecture) -> LatentShape | None:
    return next(iter(model.layers_of(LatentShape).values()), None)


@dataclass(frozen=True)
class Step:
    """One token for each sequence of a batch."""

    model: Architecture
    context: int
    batch_size: int
    runtime: Runtime

    @property
    def bytes_read(self) -> int:
        model, dtype = self.model, self.runtime.dtype_name
        held = model.cache_bytes(self.context, dtype) + model.state_bytes(dtype)
        return count_parameters(model)[0] * self.runtime.dtype.itemsize + self.batch_size * held

    @property
    def products(self) -> int:
        others = count_parameters(self.model)[0] - self.model.attention_parameters
        return self.batch_size * (others + self.model.decoding_products(self.context))

    @torch.no_grad()
    def measure(self, repeats: int, rebuilding: bool) -> tuple[float, dict[str, float]]:
        """Median seconds, and those of each operator on a CPU or of each kernel on a GPU."""
        with self.runtime.device:
            model = model_class(self.model)(model_config(self.model)).to(self.runtime.dtype).eval().base_model
            tokens, cache = torch.zeros(self.batch_size, 1, dtype=torch.long), self._cache(repeats + 2)
        for block in model.layers if rebuilding else []:
            block.self_attn.absorbed = block.self_attn.rebuilt
        seconds, cached = [], {cache_argument(model): cache}
        for _ in range(1 + repeats):
            started = self.runtime.clock()
            model(tokens, **cached)
            seconds.append(self.runtime.clock() - started)
        with profile() as profiled:
            model(tokens, **cached)
            self.runtime.clock()
        events = profiled.key_averages()
        kernels = {e.key: e.self_device_time_total / 1e6 for e in events if e.device_type == DeviceType.CUDA}
        return statistics.median(seconds[1:]), kernels or {e.key: e.self_cpu_time_total / 1e6 for e in events}

    def _cache(self, room: int) -> Any:
        model, latent = self.model, latent_shape(self.model)
        cache = reserved_cache(model_config(model), self.context + room)
        widths = (latent.latent_dim, latent.rope_dim) if latent else (model.head_dim, model.head_dim)
        for layer, shape in enumerate(model.shapes):
            if shape.recurrent:
                StateLayer.of(cache, layer).advance(self.context, None, None)
                continue
            shapes = ((self.batch_size, shape.cached_heads, self.context, width) for width in widths)
            held = WindowLayer.of(cache, layer) if shape.own_masks else None
            keys, values = cache.update(
                *(torch.randn(size, dtype=self.runtime.dtype) for size in shapes), layer
            )
            for place, group in enumerate(shape.groups if held else []):
                own = (each[:, list(group.heads)] for each in (keys, values))
                held.group(place, group.window).keep(
                    *own, torch.arange(self.context)[None], shape.first_tokens
                )
        return cache


def compare(
    name: str, layers: int, context: int, batch_size: int, repeats: int, runtime: Runtime
) -> Iterator[dict[str, Any]]:
    config = Source.locate(name).architecture.config | {"num_hidden_layers": layers}
    source = None
    for kind, model in kinds(Architecture.read(name, config)).items():
        step = Step(model, context, batch_size, runtime)
        seconds, parts = step.measure(1 if kind == REBUILDING else repeats, kind == REBUILDING)
        costs = {"measured": seconds, "by bytes": step.bytes_read, "by arithmetic": step.products}
        if runtime.device.type == "cuda":  # an engine hides the launches, which Python does not
            costs["in kernels alone"] = sum(parts.values())
        source = source or costs
        gains = {f"Speed-up, {how}": source[how] / cost for how, cost in costs.items()}
        slowest = max(parts, key=parts.get)
        share = f"`{slowest[:60]}`, {parts[slowest] / sum(parts.values()):.0%}"
        yield {"Attention": kind, "ms a step": 1000 * seconds, **gains, "Slowest operation": share}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--layers", default=2)
@click.option("--context", default=8192)
@click.option("--batch-size", default=8)
@click.option("--repeats", default=9)
@click.option("--dtype", default="auto")
def main(model: str, layers: int, context: int, batch_size: int, repeats: int, dtype: str) -> None:
    records.save(compare(model, layers, context, batch_size, repeats, Runtime.choose(dtype=dtype)), model)


if __name__ == "__main__":
    main()
