"""What `convert --method fit` keeps of a model, and what it costs beside the source's forward passes.

python benchmarks/fit.py openai-community/gpt2 --groups 4 --data wiki.valid.raw --score wiki.test.raw
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import click
from processes import SURGERY, measure

import surgery

CODE = argparse.__file__
OTHER_TEXTS = {"the Python manual": None, "code": CODE}
OTHER_SEQ_LEN = 1024
TIMED_TOKENS = 4096


def forward_seconds_a_token(model: str, seq_len: int) -> float:
    """Of the whole source, logits included, on the device and in the dtype that `fit` used."""
    import torch

    from surgery.checkpoint.loading import load_model, load_tokenizer
    from surgery.checkpoint.source import Source
    from surgery.common.runtime import Runtime
    from surgery.data.corpus import Corpus, cut_sequences

    source, runtime = Source.locate(model), Runtime.choose()
    loaded = load_model(source, runtime)
    tokens = Corpus(None).tokens(load_tokenizer(source), max(TIMED_TOKENS, seq_len)).to(runtime.device)
    windows = cut_sequences(tokens, seq_len)
    with torch.no_grad():
        loaded(windows[:1, :64])
        started = runtime.clock()
        for window in windows:
            loaded(window[None], use_cache=False)
    return (runtime.clock() - started) / windows.numel()


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", type=int, required=True)
@click.option("--data", help="Text to fit on. Without it the model writes its own.")
@click.option("--tokens", default="64k")
@click.option("--score", required=True, help="Text to score, which must not be --data.")
@click.option("--seq-len", default=1024, help="Of the 8 windows of --score.")
@click.option("--other-windows", default=4, help="Of the Python manual and of code.")
@click.option("--baseline/--no-baseline", default=True, help="Run the source on --score too, for KL.")
@click.option("--tune/--no-tune", default=True)
@click.option("--mean", is_flag=True, help="Score --method mean too.")
@click.option("--keep-in", type=click.Path(path_type=Path), help="A folder to keep the models in.")
def main(
    model: str,
    groups: int,
    data: str | None,
    tokens: str,
    score: str,
    seq_len: int,
    other_windows: int,
    baseline: bool,
    tune: bool,
    mean: bool,
    keep_in: Path | None,
) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does, for a fair forward pass
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = keep_in or Path(scratch)
        options = [
            "--groups",
            groups,
            "--tokens",
            tokens,
            "-o",
            folder / "fit",
            "--tune" if tune else "--no-tune",
            *["--data", data] * bool(data),
        ]
        run = measure(SURGERY, "convert", model, "--method", "fit", *options, "--json", quiet=False)
        calibration = json.loads(run.stdout)["calibration"]
        print(f"fit: {run.seconds:.0f} s in {calibration['dtype']}, peak {run.peak_gib:.2f} GiB", flush=True)
        forward = calibration["tokens"] * forward_seconds_a_token(model, calibration["seq_len"])
        print(f"a forward pass: {forward:.0f} s; fit took {run.seconds / forward:.1f}", flush=True)

        if mean:
            surgery.convert(model, groups=groups, output=folder / "mean")
        for method in ["fit", *["mean"] * mean]:
            report(folder / method, model if baseline else None, "--score", score, seq_len, 8)
            for name, text in OTHER_TEXTS.items():
                report(folder / method, model, name, text, OTHER_SEQ_LEN, other_windows)


def report(
    model: Path, baseline: str | None, name: str, text: str | None, seq_len: int, windows: int
) -> None:
    result = surgery.eval(
        model,
        baseline=baseline,
        data=text,
        seq_len=seq_len,
        windows=windows,
        dtype="float32",
        speed=False,
        recall=False,
    )
    beside = f" (source {result.baseline.perplexity:.2f}), KL {result.kl:.3f}" if result.baseline else ""
    print(f"{model.name} on {name}: perplexity {result.model.perplexity:.2f}{beside}", flush=True)


if __name__ == "__main__":
    main()
