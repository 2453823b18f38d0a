"""Print evaluations and sweeps."""

from surgery.cli.console import line, table
from surgery.common.progress import say
from surgery.common.units import format_bytes, format_duration
from surgery.reporting.tables import side_by_side
from surgery.results.evaluation import Evaluation, Measurements
from surgery.results.sweep import SOURCE, Sweep


def show_break_even(tokens: int | None) -> None:
    if tokens is not None:
        line(f"With its fixed state, it saves memory past {tokens:,} tokens of context.")


def show_evaluation(result: Evaluation) -> None:
    if result.verdict:
        line(f"Verdict at {result.context:,} tokens: {result.verdict.decision}")
        for reason in result.verdict.reasons:
            line(f"- {reason}")
        line(f"Next: {result.verdict.next_step}")
    else:
        line("No verdict, which needs --baseline.")
    cache = f", with its cache in {result.cache_dtype}" if result.cache_dtype else ""
    line(f"\nModel: {result.model.name}{cache}")
    if result.baseline:
        line(f"Baseline: {result.baseline.name}")
    amount = "pairs" if result.model.cache_bytes_per_source_token else f"x {result.seq_len:,} tokens"
    if result.engine and result.cache_share:
        line(f"In {result.engine}, its cache takes {result.cache_share:.1%} of the baseline's.")
    line(f"{result.windows} {amount} of {result.data}, on {result.device} in {result.dtype}")
    for headers, rows in side_by_side(result):
        table(headers, rows)
    show_break_even(result.break_even_tokens)
    if result.prompt:
        line(f"Prompt: {result.prompt!r}\nModel: {result.model.sample!r}")
        if result.baseline:
            line(f"Baseline: {result.baseline.sample!r}")
    if result.report:
        line(f"Report: {result.report}")
    for warning in result.warnings:
        say(f"Warning: {warning}")


def show_sweep(result: Sweep) -> None:
    cache = f"Cache at {result.context:,}"
    if result.baseline is None:
        costs = [(point, point.estimate) for point in result.points if point.estimate]
        rows = [
            [p.name, f"{p.cache_share:.1%}", format_bytes(c.memory_bytes), format_duration(c.seconds)]
            for p, c in costs
        ]
        table(["", cache, "Memory", "Time to make"], rows)
        total = format_duration(sum(cost.seconds for _, cost in costs))
        line(f"Would write {result.output}, after about {total} and the time to score them.")
        return
    rows = [[SOURCE, "100.0%", *_figures(result.baseline, None)]]
    for point in result.points:
        figures = ["failed"]
        if point.evaluation:
            figures = [*_figures(point.evaluation.model, point.worst_kl), str(point.decision)]
        made = [format_duration(point.seconds)] if point.seconds and not point.fp8_cache else []
        rows.append([point.name, f"{point.cache_share:.1%}", *figures, *made])
    # Headings on two lines leave room for the names in 80 columns.
    table(["", cache.replace(" at ", " at\n"), "Worst\nKL", "Facts", "Verdict", "Made\nin"], rows)
    evaluation = next(point.evaluation for point in result.points if point.evaluation)
    line(f"On {evaluation.windows} sequences of {evaluation.data}, which no point learnt from.")
    line(f"Report: {result.report}")
    for point in result.points:
        if point.error:
            say(f"Warning: {point.name} failed, and running this again retries it. {point.error}")
    line(result.verdict or "To choose among these, run this again with --max-kl or --max-cache.")
    if result.best and result.best.command:
        line(result.best.command)


def _figures(measured: Measurements, kl: float | None) -> list[str]:
    facts = measured.recall[-1].passkey if measured.recall else None
    return ["" if kl is None else f"{kl:.4f}", "" if facts is None else f"{facts:.0%}"]
