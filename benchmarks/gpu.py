"""Run every CUDA path offline, on random layers shaped like Llama-2-7B's. A fault stops only its step.

python benchmarks/gpu.py

`--device cpu --small` checks this script itself.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import decoding
import records
import synthetic
import torch

import surgery
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime

AGREEMENT = 0.01  # between perplexities on the device and on the CPU, both in float32
Steps = Iterator[tuple[str, Callable[[], object]]]


def bandwidth(runtime: Runtime) -> float:
    """Bytes a second, read and written by a large copy."""
    source, seconds = torch.ones(2**28, dtype=torch.bfloat16, device=runtime.device), []
    target = torch.empty_like(source)
    for _ in range(3):
        started = runtime.clock()
        target.copy_(source)
        seconds.append(runtime.clock() - started)
    return 2 * source.nbytes / min(seconds)


class Bench:
    def __init__(self, folder: Path, device: str, small: bool) -> None:
        self._folder, self._device, self._small = folder, device, small
        self._source, self._text = folder / "source", argparse.__file__
        heads, size, vocabulary = (4, 16, 512) if small else (32, 128, 32_000)
        synthetic.write(self._source, 2, heads, size, vocabulary)
        self._seq_len = 64 if small else 1024
        self._shapes = {
            "GQA": {"keep": 0.25, "method": "fit"},
            "MQA": {"groups": 1},
            "MLA": {"latent_dim": 16 if small else 512, "latent_norm": True},
            "hybrid": {"linear_layers": "50%"},
            "windows": {"window_layers": "50%", "window": self._seq_len // 4, "sink": "logit"},
            "planned": {"max_cache": "15%", "cache_dtype": "q4_0", "context": 4 * self._seq_len},
        }

    def steps(self) -> Steps:
        for kind in self._shapes:
            yield f"convert to {kind}", partial(self._convert, kind)
            yield f"train {kind}", partial(self._train, kind)
            yield f"serve {kind}", partial(self._serve, kind)
            yield f"{kind} against the CPU", partial(self._agree, kind)
        for kind in ("MLA", "hybrid", "windows"):
            yield f"export {kind}", partial(self._export, kind)
        yield "decode", self._decode

    def _convert(self, kind: str) -> object:
        # The first fit has the source write its text, and the others read a file.
        text = {"tokens": 8 * self._seq_len, "seq_len": self._seq_len, "device": self._device}
        text = {} if kind == "MQA" else text if kind == "GQA" else text | {"data": self._text}
        found = surgery.convert(self._source, output=self._folder / kind, **self._shapes[kind], **text)
        return found.calibration and f"held-out KL {found.calibration.kl:.3f}"

    def _train(self, kind: str) -> object:
        budget = {
            "tokens": 4 * self._seq_len,
            "seq_len": self._seq_len,
            "gradient_checkpointing": kind == "MLA",
        }
        places = {"data": self._text, "output": self._folder / "trained", "overwrite": True}
        training = surgery.uptrain(self._folder / kind, device=self._device, **budget, **places).training
        speed = f"{training.tokens_per_second:,.0f} tokens/s"
        return f"KL {training.before.kl:.3f} to {training.after.kl:.3f}, {speed}"

    def _serve(self, kind: str) -> object:
        shape = {"seq_len": self._seq_len, "windows": 1, "contexts": [4 * self._seq_len], "batch_sizes": [8]}
        cuda = Runtime.choose(self._device).device.type == "cuda"
        found = surgery.eval(
            self._folder / kind, device=self._device, largest_batch=cuda, prompt="a", **shape
        )
        load, stored = found.model.loads[-1], (self._folder / kind).glob("*.safetensors")
        held = Source.locate(self._folder / kind).architecture.cache_size("bfloat16").at(load.context)
        read = sum(path.stat().st_size for path in stored) + load.batch_size * held
        speed = load.decode_tokens_per_second or 0
        share = speed / load.batch_size * read / bandwidth(Runtime.choose(self._device))
        return (
            f"{speed:,.0f} tokens/s, {share:.1%} of the bandwidth limit, "
            f"largest batch {found.model.largest_batch}"
        )

    def _agree(self, kind: str) -> object:
        scoring = {"seq_len": 128, "windows": 1, "speed": False, "recall": False, "dtype": "float32"}
        gaps = []
        for cache_dtype in (None, "fp8"):
            ours, cpu = (
                surgery.eval(
                    self._folder / kind, device=device, cache_dtype=cache_dtype, **scoring
                ).model.perplexity
                for device in (self._device, "cpu")
            )
            gaps.append(abs(ours / cpu - 1))
        if not max(gaps) < AGREEMENT:
            raise ValueError(f"Perplexities differ by {gaps}.")
        return "perplexity differs by {:.1e}, and with an FP8 cache by {:.1e}".format(*gaps)

    def _export(self, kind: str) -> object:
        found = surgery.export(
            self._folder / kind, device=self._device, output=self._folder / f"{kind}-stock"
        )
        return ", ".join(f"KL {gap.kl:.0e} in {gap.dtype}" for gap in found.gaps)

    def _decode(self) -> object:
        context, batch_size = (256, 2) if self._small else (4096, 32)
        runtime = Runtime.choose(self._device)
        _, *rows = decoding.compare(str(self._source), 2, context, batch_size, 20, runtime)
        gains = (
            f"{row['Attention']} {row['Speed-up, measured']:.2f} ({row['Speed-up, by bytes']:.2f})"
            for row in rows
        )
        return f"speed-up, measured (and by bytes): {'; '.join(gains)}"


def run(device: str, small: bool) -> Iterator[dict[str, Any]]:
    runtime = Runtime.choose(device)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.environ["SURGERY_CACHE"] = scratch
        for name, step in Bench(Path(scratch), device, small).steps():
            if cuda := runtime.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(runtime.device)
            started = runtime.clock()
            try:
                outcome = step()
            except Exception:
                traceback.print_exc()
                outcome = "FAILED"
            peak = torch.cuda.max_memory_allocated(runtime.device) / 2**30 if cuda else None
            yield {
                "Step": name,
                "Seconds": runtime.clock() - started,
                "Peak, GiB": peak,
                "Outcome": str(outcome or "done"),
            }
            torch.cuda.empty_cache()


@click.command(help=__doc__)
@click.option("--device", default="cuda")
@click.option("--small", is_flag=True, help="Layers of 4 heads of size 16.")
def main(device: str, small: bool) -> None:
    rows = records.save(run(device, small), device)
    failed = [row["Step"] for row in rows if row["Outcome"] == "FAILED"]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
