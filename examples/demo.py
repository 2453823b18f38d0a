"""Cut a small model's cache to a third, by pooling and by fitting, and show both beside the source."""

from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

import surgery

PROMPT = "The best way to learn a new language is"


@click.command(help=__doc__)
@click.argument("model")
@click.option("--tokens", default="12k", help="For the model to write and be fitted on. More keep more.")
@click.option("--folder", default="out", type=click.Path(path_type=Path))
def main(model: str, tokens: str, folder: Path) -> None:
    results = {}
    for method in ("mean", "fit"):
        output = folder / f"demo-{method}"
        surgery.convert(model, keep=0.34, method=method, tokens=tokens, output=output, overwrite=True)
        results[method] = surgery.eval(
            output, baseline=model, windows=3, recall=False, rivals=False, prompt=PROMPT
        )
    mean, fit = results.values()
    columns = {"source": fit.baseline, "mean": mean.model, "fit": fit.model}

    table = Table("", *columns, box=box.SIMPLE_HEAD)
    table.add_row("Cache a token, KiB", *(f"{m.cache_bytes_per_token / 1024:g}" for m in columns.values()))
    table.add_row("Perplexity", *(f"{m.perplexity:,.1f}" for m in columns.values()))
    table.add_row("KL, nats a token", "", f"{mean.kl:.3f}", f"{fit.kl:.3f}")
    table.add_row("Top-1 agreement", "", f"{mean.top1_agreement:.0%}", f"{fit.top1_agreement:.0%}")
    table.add_row("Prefill, tokens/s", *(f"{m.prefill_tokens_per_second:,.0f}" for m in columns.values()))
    table.add_row("Decode, tokens/s", *(f"{m.decode_tokens_per_second:,.1f}" for m in columns.values()))
    table.add_row("Verdict", "", mean.verdict.decision, fit.verdict.decision)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\n{model}, on {fit.windows} x {fit.seq_len:,} tokens of {fit.data}", table)
    console.print(f"{PROMPT}...")
    for name, measured in columns.items():
        console.print(f"{name:>7}: {measured.sample!r}")


if __name__ == "__main__":
    try:
        main()
    except surgery.SurgeryError as error:
        raise SystemExit(f"Error: {error}") from error
