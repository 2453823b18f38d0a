"""The time and peak memory of `surgery convert MODEL FLAGS`, beside forward passes over as many tokens.

python benchmarks/cost.py openai-community/gpt2 "--groups 4 --method fit --tokens 16k" --context 1024
"""

import json
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from conversions import Runs, conversion_benchmark, convert_command
from processes import measure

from surgery.data.corpus import manual_tokens
from surgery.text.sources import encoder_of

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
    tokens = manual_tokens(encoder_of(source), max(TIMED_TOKENS, seq_len)).to(runtime.device)
    sequences = cut_sequences(tokens, seq_len)
    with torch.no_grad():
        loaded(sequences[:1, :64])
        started = runtime.clock()
        for sequence in sequences:
            loaded(sequence[None], use_cache=False)
    return (runtime.clock() - started) / sequences.numel()


def rows(runs: Runs) -> Iterator[dict[str, Any]]:
    forward_seconds = cache(partial(forward_seconds_a_token, runs.model))
    for flags, run in runs.by_flags.items():
        calibration, seconds = run.result["calibration"], run.result["seconds"]
        dry_run = measure(*convert_command(runs.model, flags, runs.context, run.output), "--dry-run")
        yield {
            "Conversion": f"`{flags}`",
            "Minutes": run.seconds / 60,
            "In forward passes": run.seconds
            / calibration["tokens"]
            / forward_seconds(calibration["seq_len"]),
            "Over `--dry-run`": seconds / json.loads(dry_run.stdout)["estimate"]["seconds"],
            "Peak memory, GiB": run.peak_gib,
            "Apart from generating": run.peak_without_generating_gib,
        }


if __name__ == "__main__":
    conversion_benchmark(rows, __doc__)()
