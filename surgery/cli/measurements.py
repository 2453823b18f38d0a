"""Print evaluations and sweeps."""

from collections.abc import Callable, Iterator
from typing import Any

from surgery.cli.console import line, table
from surgery.common.progress import say
from surgery.common.units import format_bytes, format_duration
from surgery.results.evaluation import CHAT, LONG_REPLIES, Evaluation, Measurements, Recall
from surgery.results.sweep import SOURCE, Sweep

LOAD_SPEEDS: dict[str, Any] = {
    "prefill_tokens_per_second": ("Prefill", "{:,.0f}".format),
    "decode_tokens_per_second": ("Decode", "{:,.1f}".format),
}


def show_break_even(tokens: int | None) -> None:
    if tokens is not None:
        line(f"With its fixed state, it saves memory past {tokens:,} tokens of context.")


def _show_verdict(result: Evaluation) -> None:
    if result.verdict:
        line(f"Verdict at {result.context or result.seq_len:,} tokens: {result.verdict.decision}")
        for reason in result.verdict.reasons:
            line(f"- {reason}")
    else:
        line("No verdict, which needs --baseline.")
    line("")


def show_evaluation(result: Evaluation) -> None:
    _show_verdict(result)
    models = {"Model": result.model} | ({"Baseline": result.baseline} if result.baseline else {})
    for role, measured in models.items():
        line(
            f"{role}: {measured.name}"
            + {None: "", 8: ", with an FP8 cache", 4: ", with a 4-bit cache"}[result.rounding]
            * (role == "Model")
        )
    amount = "pairs" if result.model.cache_bytes_per_source_token else f"x {result.seq_len:,} tokens"
    line(f"{result.windows} {amount} of {result.data}, on {result.device} in {result.dtype}")

    def row(label: str, key: str, style: Callable[[float], str]) -> list[list[str]]:
        values = [getattr(measured, key) for measured in models.values()]
        if not any(values) or None in values:
            return []
        ratio = [f"{values[0] / values[1]:,.2f}x" if values[1] else ""] if result.baseline else []
        return [[label, *map(style, values), *ratio]]

    rows = row("Perplexity", "perplexity", "{:,.2f}".format)
    if result.baseline:
        rows.append(["KL, nats a token", f"{result.kl:.4f}"])
        rows.append(["KL, worst sequence", f"{result.worst_window_kl:.4f}"])
        for name, kl in result.kl_intervals.items():
            rows.append([f"KL, {name}", f"{kl.value:.4f}", "", f"{kl.low:.3f} to {kl.high:.3f}"])
        rows.append(["Top-1 agreement", f"{result.top1_agreement:.1%}"])
    rows += _recall(result, list(models.values()))
    rows += _chat(result, list(models.values()))
    for task, scores in (result.model.tasks or {}).items():
        for metric in scores:
            rows.append(
                [f"{task}, {metric}", *(f"{(m.tasks or {})[task][metric]:.3f}" for m in models.values())]
            )
    rows += row("Parameters", "parameters", "{:,}".format)
    rows += row(f"Cache at {result.context:,}", "cache_bytes", format_bytes)
    rows += row("Cache a token", "cache_bytes_per_token", format_bytes)
    rows += row("Cache a source token", "cache_bytes_per_source_token", format_bytes)
    rows += row("Fixed state", "state_bytes", format_bytes)
    rows += row("Prefill, tokens/s", "prefill_tokens_per_second", "{:,.0f}".format)
    rows += row("Decode, tokens/s", "decode_tokens_per_second", "{:,.1f}".format)
    rows += _loads(list(models.values()))
    table(["", *models, *["Ratio or 95% bar"] * bool(result.baseline)], rows)
    if result.rivals:
        _show_rivals(result)
    show_break_even(result.break_even_tokens)
    if result.prompt:
        line(f"Prompt: {result.prompt!r}")
        for role, measured in models.items():
            line(f"{role}: {measured.sample!r}")
    if result.report:
        line(f"Report: {result.report}")
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _show_rivals(result: Evaluation) -> None:
    def row(name: str, share: float | None, kl: float | None, recall: Recall | None) -> list[str]:
        facts = [f"{recall.passkey:.0%}", f"{recall.log_probability:.2f}"] if recall and recall.facts else []
        return [name, f"{share:.1%}", f"{kl:.4f}", *facts]

    own = next((each for each in result.model.recall or [] if each.length == result.context), None)
    rows = [row("model", result.cache_share, result.worst_kl, own)]
    rows += [row(rival.name, rival.cache_share, rival.worst_kl, rival.recall) for rival in result.rivals]
    table(
        ["", "Share of a\n16-bit cache", "Worst KL", "Facts", "Their log-\nprobability"][: len(rows[0])], rows
    )


def _recall(result: Evaluation, models: list[Measurements]) -> Iterator[list[str]]:
    for place, found in enumerate(zip(*(each.recall or [] for each in models), strict=True)):
        kept, at = result.recall_kept[place] if result.recall_kept else None, f" at {found[0].length:,}"
        notes = dict.fromkeys(kept.says_nothing if kept else [], "says nothing")
        if kept and kept.share:
            notes[kept.probe] = f"{kept.share.low:.2f}x to {kept.share.high:.2f}x"
        if kept and (gain := kept.log_probability_change):
            notes["answers"] = f"{gain.low:+.2f} to {gain.high:+.2f}"
        rows = [("copying", "Copy" + at, [f"{each.copy:.0%}" for each in found])]
        if found[0].facts:
            rows[:0] = [
                ("facts", f"Of {found[0].facts} facts{at}", [f"{each.passkey:.0%}" for each in found]),
                *(
                    (task, f"  {task}", [f"{each.by_task[task]:.0%}" for each in found])
                    for task in found[0].by_task
                ),
                ("answers", "  log-probability", [f"{each.log_probability:.2f}" for each in found]),
            ]
        yield from (
            [label, *cells, *([notes[probe]] if probe in notes else [])] for probe, label, cells in rows
        )


def _chat(result: Evaluation, models: list[Measurements]) -> Iterator[list[str]]:
    for name, key, turns in ((CHAT, "chat", "turns"), (LONG_REPLIES, "long_replies", LONG_REPLIES)):
        chats = list(filter(None, (getattr(measured, key) for measured in models)))
        for outcome in ("ended", "looped") if chats else ():
            moved = result.reply_changes.get(name, {}).get(outcome)
            bars = [f"{moved.low:+.0%} to {moved.high:+.0%}"] if moved else []
            yield [
                f"Of {chats[0].turns} {turns}, {outcome}",
                *(f"{getattr(each, outcome):.0%}" for each in chats),
                *bars,
            ]


def _loads(models: list[Measurements]) -> Iterator[list[str]]:
    """The rows above have the speed at --seq-len, so a lone load adds only its memory."""
    for loads in zip(*(measured.loads or [] for measured in models), strict=True):
        rows = {"peak_memory_bytes": ("Peak memory", format_bytes)}
        if len(models[0].loads or []) > 1 or any(load.out_of_memory for load in loads):
            rows = LOAD_SPEEDS | rows
        for key, (label, style) in rows.items():
            values = [getattr(load, key) for load in loads]
            if any(values) or key == "decode_tokens_per_second":
                cells = [style(value) if value else "out of memory" for value in values]
                ratio = [f"{values[0] / values[1]:,.2f}x"] if len(values) > 1 and all(values) else []
                yield [f"{label} at {loads[0].context:,} x {loads[0].batch_size}", *cells, *ratio]
    if models[0].largest_batch is not None:
        yield ["Largest batch", *(f"{measured.largest_batch:,}" for measured in models)]


def show_sweep(result: Sweep) -> None:
    cache = f"Cache at {result.context:,}"
    if result.baseline is None:
        rows = [
            [
                p.name,
                f"{p.cache_share:.1%}",
                format_bytes(p.estimate.memory_bytes),
                format_duration(p.estimate.seconds),
            ]
            for p in result.points
            if p.estimate
        ]
        table(["", cache, "Memory", "Time to make"], rows)
        total = format_duration(sum(point.estimate.seconds for point in result.points if point.estimate))
        line(f"Would write {result.output}, after about {total} and the time to score them.")
        return
    rows = [[SOURCE, "100.0%", *_figures(result.baseline, None)]]
    for point in result.points:
        figures = (
            [*_figures(point.evaluation.model, point.worst_kl), str(point.decision)]
            if point.evaluation
            else ["failed"]
        )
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
