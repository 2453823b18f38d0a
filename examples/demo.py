"""Cut a small model's cache to a third, by pooling and by a plan, and show both beside the source."""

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
    for name, asked in {"mean": {"keep": 0.34}, "plan": {"max_cache": 0.34, "tokens": tokens}}.items():
        output = folder / f"demo-{name}"
        surgery.convert(model, **asked, output=output, overwrite=True)
        results[name] = surgery.eval(
            output, baseline=model, windows=3, recall=False, rivals=False, prompt=PROMPT
        )
    mean, plan = results.values()
    columns = {"source": plan.baseline, "mean": mean.model, "plan": plan.model}

    table = Table("", *columns, box=box.SIMPLE_HEAD)
    table.add_row(
        f"Cache at {plan.context:,}, MiB", *(f"{m.cache_bytes / 2**20:.1f}" for m in columns.values())
    )
    table.add_row("Perplexity", *(f"{m.perplexity:,.1f}" for m in columns.values()))
    table.add_row("KL, nats a token", "", f"{mean.kl:.3f}", f"{plan.kl:.3f}")
    table.add_row("Top-1 agreement", "", f"{mean.top1_agreement:.0%}", f"{plan.top1_agreement:.0%}")
    table.add_row("Prefill, tokens/s", *(f"{m.prefill_tokens_per_second:,.0f}" for m in columns.values()))
    table.add_row("Decode, tokens/s", *(f"{m.decode_tokens_per_second:,.1f}" for m in columns.values()))
    table.add_row("Verdict", "", mean.verdict.decision, plan.verdict.decision)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\n{model}, on {plan.windows} x {plan.seq_len:,} tokens of {plan.data}", table)
    console.print(f"{PROMPT}...")
    for name, measured in columns.items():
        console.print(f"{name:>7}: {measured.sample!r}")


if __name__ == "__main__":
    try:
        main()
    except surgery.SurgeryError as error:
        raise SystemExit(f"Error: {error}") from error
