"""Run a GGUF file in the `scores` program that `make test-gguf` builds."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy
import torch


class Scores(NamedTuple):
    logits: torch.Tensor
    step_seconds: float
    cache_bytes: float  # as llama.cpp reports it, with any state


def run(gguf: str, tokens: torch.Tensor, decoded: int, cache_type: str = "f32") -> Scores:
    given, written = Path(gguf).with_suffix(".tokens"), Path(gguf).with_suffix(".logits")
    tokens.int().numpy().tofile(given)
    command = [
        Path(os.environ["LLAMA_CPP"], "build/bin/scores"),
        gguf,
        given,
        written,
        str(decoded),
        cache_type,
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    logits = torch.from_numpy(numpy.fromfile(written, numpy.float32)).view(len(tokens), -1)
    for path in (given, written):
        path.unlink()
    sizes = re.findall(
        r"^llama_(?:kv_cache|memory_recurrent): size = *([0-9.]+) MiB", done.stderr, re.MULTILINE
    )
    return Scores(logits, float(done.stdout), sum(map(float, sizes)) * 2**20)
