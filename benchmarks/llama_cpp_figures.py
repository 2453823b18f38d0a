"""Converted models in llama.cpp, beside their source: agreement with transformers, cache and decoding speed.

LLAMA_CPP=.venv/llama.cpp python benchmarks/llama_cpp_figures.py SOURCE CONVERTED...

`make test-gguf` builds that llama.cpp. It runs on one thread, with weights in float32 and a 16-bit cache.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import llama_cpp_runs
import records
import torch
import torch.nn.functional as F

import surgery
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.shipped import shipped_texts
from surgery.engines.registry import ENGINES
from surgery.text.sources import encoder_of

DECODED = 32


@torch.no_grad()
def figures(model: str, scored: int, context: int) -> dict[str, float]:
    source, runtime = Source.locate(model), Runtime.choose("cpu", "float32")
    tokens = torch.tensor(encoder_of(source).ids("".join(shipped_texts("evaluation")["prose"]))[:context])
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        gguf = surgery.export(model, gguf=True, quant="F32", output=Path(scratch, "gguf")).gguf
        found = llama_cpp_runs.run(gguf, tokens, DECODED, "f16")
    loaded, read = load_model(source, runtime), tokens[None, :scored]
    loss = F.cross_entropy(found.logits[: scored - 1], tokens[1:scored]) - loaded(read, labels=read).loss
    said = ENGINES["llama.cpp"].cache_bytes(source.architecture.shapes, context)
    return {
        "perplexity": loss.exp().item(),
        "cache": found.cache_bytes / said,
        "seconds": found.step_seconds,
        "bytes": said + 4 * loaded.num_parameters(),
    }


def rows(models: tuple[str, ...], scored: int, context: int) -> Iterator[dict[str, Any]]:
    first = None
    for model in models:
        found = figures(model, scored, context)
        first = first or found
        yield {
            "Model": f"`{Path(model).name}`",
            "Perplexity, % over transformers'": 100 * (found["perplexity"] - 1),
            "Cache, times what we say": found["cache"],
            "Decoding speed-up": first["seconds"] / found["seconds"],
            "Bound from bytes": first["bytes"] / found["bytes"],
        }


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--scored", default=4096, help="The tokens that perplexity is measured on.")
@click.option("--context", default=8192, help="Of the cache, and of decoding.")
def main(models: tuple[str, ...], scored: int, context: int) -> None:
    records.save(rows(models, scored, context), models[0])


if __name__ == "__main__":
    main()
