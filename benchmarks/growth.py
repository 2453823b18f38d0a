"""Prefill and decoding of windows by head beside the source, as the context grows.

python benchmarks/growth.py HuggingFaceTB/SmolLM2-1.7B-Instruct

MODEL gives only a shape, as in decoding.py. At 8,192 tokens the windows keep a quarter of the cache.
"""

from collections.abc import Iterator
from typing import Any

import click
import records
import torch
from decoding import Step, kinds

from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import model_class, model_config
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime


@torch.no_grad()
def prefill_seconds(model: Architecture, context: int, runtime: Runtime) -> float:
    with runtime.device:
        loaded = model_class(model)(model_config(model)).to(runtime.dtype).eval().base_model
        tokens = torch.zeros(1, context, dtype=torch.long)
    loaded(tokens[:, :512])
    started = runtime.clock()
    loaded(tokens)
    return runtime.clock() - started


def rows(name: str, layers: int, contexts: tuple[int, ...], batch_size: int) -> Iterator[dict[str, Any]]:
    config, runtime = (
        Source.locate(name).architecture.config | {"num_hidden_layers": layers},
        Runtime.choose(),
    )
    models = [kinds(Architecture.read(name, config))[kind] for kind in ("source", "windows by head")]
    for context in contexts:
        steps = [Step(model, context, batch_size, runtime) for model in models]
        before, after = (step.measure(9, False)[0] for step in steps)
        allowed = steps[0].bytes_read / steps[1].bytes_read
        prefills = [prefill_seconds(model, context, runtime) for model in models]
        yield {
            "Context": context,
            "Prefill, speed-up": prefills[0] / prefills[1],
            "Decoding, speed-up": before / after,
            "By bytes": allowed,
            "Share of that": before / after / allowed,
        }


@click.command(help=__doc__)
@click.argument("model")
@click.option("--layers", default=2)
@click.option("--context", "contexts", multiple=True, default=(1024, 4096, 8192))
@click.option("--batch-size", default=8)
def main(model: str, layers: int, contexts: tuple[int, ...], batch_size: int) -> None:
    records.save(rows(model, layers, contexts, batch_size), model)


if __name__ == "__main__":
    main()
