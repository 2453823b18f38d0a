"""The KL of a rounded cache as we simulate it, beside `llama-perplexity`'s on the same tokens.

LLAMA_CPP=.venv/llama.cpp python benchmarks/llama_rounding.py MODEL

`make test-gguf` builds that llama.cpp. Like it, this scores the second half of each sequence. Weights are
float32.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import records
import torch
import torch.nn.functional as F

import surgery
from surgery.architecture.cache_types import CACHE_TYPES
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.shipped import shipped_texts
from surgery.evaluation.subject import Subject
from surgery.inference.rounded_cache import rounded_cache
from surgery.text.sources import encoder_of


@torch.no_grad()
def rows(model: str, length: int, count: int, scratch: Path) -> Iterator[dict[str, Any]]:
    source, prose = Source.locate(model), shipped_texts("evaluation")["prose"][0]
    subject, encoder = Subject(source), encoder_of(source)
    gguf = surgery.export(model, gguf=True, quant="F32", output=scratch / "gguf").gguf
    (scratch / "text").write_text(prose, "utf-8")
    tokens = torch.tensor([*([] if encoder.bos is None else [encoder.bos]), *encoder.ids(prose)])
    sequences, loaded = (
        tokens[: count * length].view(count, length),
        subject.load(Runtime.choose("cpu", "float32")),
    )
    sequences[:, 0] = sequences[:, 0] if encoder.bos is None else encoder.bos

    def ours() -> torch.Tensor:
        return loaded(sequences).logits[:, length // 2 : -1].flatten(0, 1).log_softmax(-1)

    def theirs(*flags: str) -> str:
        shape = ["-c", str(length), "-b", str(length), "--chunks", str(count), "-t", "1", "-fa", "on"]
        files = ["-m", gguf, "-f", scratch / "text", "--kl-divergence-base", scratch / "logits"]
        program = Path(os.environ["LLAMA_CPP"], "build/bin/llama-perplexity")
        return subprocess.check_output([program, *files, *shape, *flags], stderr=subprocess.STDOUT, text=True)

    exact, _ = ours(), theirs()
    for name in ("q8_0", "q4_0"):
        with rounded_cache(subject.caching_modules(loaded), CACHE_TYPES[name]):
            simulated = F.kl_div(ours(), exact, log_target=True, reduction="batchmean").item()
        found = float(
            re.search(r"Mean +KLD: +(\S+)", theirs("--kl-divergence", "-ctk", name, "-ctv", name))[1]
        )
        kls = {"Simulated KL, thousandths": 1000 * simulated, "`llama-perplexity`'s": 1000 * found}
        yield {"Cache": f"`{name}`", **kls}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--seq-len", default=512)
@click.option("--sequences", default=4)
def main(model: str, seq_len: int, sequences: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        records.save(rows(model, seq_len, sequences, Path(scratch)), model)


if __name__ == "__main__":
    main()
