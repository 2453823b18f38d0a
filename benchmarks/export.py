"""Export a model, and score it beside the unexported one in float32 and bfloat16, with transformers alone.

python benchmarks/export.py model-hybrid --score wiki.test.raw
"""

import math
import tempfile
from pathlib import Path

import click
import records
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import surgery
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus
from surgery.data.encoding import cut_sequences
from surgery.data.rows import Omissions
from surgery.exporting.check import logits_of
from surgery.text.sources import encoder_of


def perplexity(folder: str, sequences: torch.Tensor, dtype: torch.dtype, bundled: bool) -> float:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=Runtime.choose().device, trust_remote_code=bundled
    )
    losses = [
        F.cross_entropy(logits_of(model, sequence[None], len(sequence))[:-1], sequence[1:])
        for sequence in sequences
    ]
    return math.exp(sum(losses) / len(losses))


@click.command(help=__doc__)
@click.argument("model")
@click.option("--score", required=True)
@click.option("--windows", "count", default=2)
@click.option("--seq-len", default=1024)
def main(model: str, score: str, count: int, seq_len: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        export = surgery.export(model, output=Path(scratch, "stock"))
        tokens = encoder_of(Source.locate(model)).joined(
            Corpus(score).items(Omissions()), Omissions(), count * seq_len
        )
        sequences = cut_sequences(tokens, seq_len)
        for dtype in (torch.float32, torch.bfloat16):
            ours, stock = (
                perplexity(model, sequences, dtype, True),
                perplexity(export.output, sequences, dtype, False),
            )
            rows.append(
                {
                    "Exported as": export.model_type,
                    "Run in": str(dtype),
                    "Perplexity": ours,
                    "Change, %": 100 * (stock / ours - 1),
                }
            )
    records.save(rows, model)


if __name__ == "__main__":
    main()
