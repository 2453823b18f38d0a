"""The time and peak memory of `surgery convert MODEL FLAGS`, beside forward passes over as many tokens.

python benchmarks/cost.py openai-community/gpt2 "--groups 4 --method fit --tokens 16k"
"""

import json
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import records
from processes import SURGERY, measure

from surgery.data.corpus import manual_tokens
from surgery.data.encoding import Encoder

TIMED_TOKENS = 4096


def forward_seconds_a_token(model: str, seq_len: int) -> float:
    """Of the whole source, logits included, on the device and in the dtype that `fit` used."""
    import torch

    from surgery.checkpoint.loading import load_model
    from surgery.checkpoint.source import Source
    from surgery.common.runtime import Runtime
    from surgery.data.encoding import cut_sequences

    source, runtime = Source.locate(model), Runtime.choose()
    loaded = load_model(source, runtime)
    tokens = manual_tokens(Encoder.of(source), max(TIMED_TOKENS, seq_len)).to(runtime.device)
    sequences = cut_sequences(tokens, seq_len)
    with torch.no_grad():
        loaded(sequences[:1, :64])
        started = runtime.clock()
        for sequence in sequences:
            loaded(sequence[None], use_cache=False)
    return (runtime.clock() - started) / sequences.numel()


def rows(model: str, conversions: tuple[str, ...], folder: Path | None) -> Iterator[dict[str, Any]]:
    runs, estimates = {}, {}
    for flags in conversions:  # all before torch is imported here, which would add to their peaks
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            os.environ["SURGERY_CACHE"] = scratch  # so that generating text is always counted
            output = Path(folder or scratch, records.output_name(flags))
            command = SURGERY, "convert", model, *shlex.split(flags), "-o", output, "--json"
            estimates[flags] = json.loads(measure(*command, "--dry-run").stdout)["estimate"]["seconds"]
            runs[flags] = measure(*command)
    for flags, run in runs.items():
        result = json.loads(run.stdout)
        calibration, planning = result["calibration"], result.get("plan", {}).get("seconds")
        forward = calibration["tokens"] * forward_seconds_a_token(model, calibration["seq_len"])
        yield {
            "Conversion": f"`{flags}`",
            "Minutes": run.seconds / 60,
            "In forward passes": run.seconds / forward,
            "Planning, over the rest": planning and planning / (result["seconds"] - planning),
            "Over `--dry-run`": result["seconds"] / estimates[flags],
            "Peak memory, GiB": run.peak_gib,
        }


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("conversions", nargs=-1, required=True)
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the conversions here.")
def main(model: str, conversions: tuple[str, ...], folder: Path | None) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does, for a fair forward pass
    records.save(rows(model, conversions, folder), model)


if __name__ == "__main__":
    main()
