"""What choosing the windowed layers costs, in forward passes of one full context.

python benchmarks/search.py HuggingFaceTB/SmolLM2-135M-Instruct --window-layers 50% --context 4096 -o windowed
"""

import os
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import click
import records
import torch
from evaluation import seconds_of

import surgery
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.conversion import fitting
from surgery.data.corpus import manual_tokens
from surgery.text.sources import encoder_of


@click.command(help=__doc__)
@click.argument("model")
@click.option("--window-layers", default="50%")
@click.option("--context", default=4096)
@click.option("-o", "--output", required=True)
def main(model: str, window_layers: str, context: int, output: str) -> None:
    source, runtime, search, times = Source.locate(model), Runtime.choose(), fitting.search_layers, []

    def timed(*arguments: Any) -> Any:
        seconds, found = seconds_of(partial(search, *arguments), runtime)
        times.append(seconds)
        return found

    # An empty cache, or stored measurements would be reused.
    with (
        TemporaryDirectory() as cache,
        patch.dict(os.environ, SURGERY_CACHE=cache),
        patch.object(fitting, "search_layers", timed),
    ):
        surgery.convert(model, window_layers=window_layers, context=context, output=output, overwrite=True)
    loaded, tokens = (
        load_model(source, runtime),
        manual_tokens(encoder_of(source), context).to(runtime.device),
    )
    with torch.no_grad():
        forward, _ = seconds_of(lambda: loaded(tokens[None], use_cache=False), runtime)
    records.save([{"The search, s": times[0], "In forward passes": times[0] / forward}], model)


if __name__ == "__main__":
    main()
