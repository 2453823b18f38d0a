"""The figures of an evaluation or a sweep as tables, for the terminal, the card and the report. No torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from surgery.common.units import format_bytes
from surgery.reporting.entries import Entry, Report
from surgery.results.evaluation import CHAT, LONG_REPLIES, Evaluation, Interval, Recall, Rival

SUMMARY, BY_KIND = "Cache and quality", "KL by kind of text"
DECIMAL, SHARE, RATE, COUNT = "{:.4f}".format, "{:.0%}".format, "{:,.1f}".format, "{:,.0f}".format

Grid = tuple[list[str], list[list[str]]]  # headers and rows


@dataclass(frozen=True)
class Cell:
    column: str
    value: float | str | None
    style: Callable[[float], str] = COUNT
    note: str = ""  # an error bar, or why the figure says nothing
    has_ratio: bool = False  # whether its ratio to the baseline's means anything

    @property
    def figure(self) -> str:
        return self.style(self.value) if isinstance(self.value, int | float) else self.value or ""

    def __str__(self) -> str:
        return f"{self.figure} ({self.note})" if self.note else self.figure


@dataclass(frozen=True)
class Table:
    title: str
    cells: dict[str, dict[str, Cell]]  # by entry, then by column

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.cells.values() for column in row))

    @property
    def rows(self) -> list[list[str]]:
        return [[name, *(str(row.get(c, "")) for c in self.columns)] for name, row in self.cells.items()]


def tables(report: Report) -> list[Table]:
    """With a row for each model. What nothing was measured for is left out."""
    found = []
    for title, cells in _SECTIONS.items():
        rows = {entry.name: cells(report, entry) for entry in report.entries}
        if rival_cells := _RIVAL_SECTIONS.get(title):
            rows |= {name: rival_cells(rival) for name, rival in report.rivals.items()}
        known = {
            name: {cell.column: cell for cell in row if cell.value is not None} for name, row in rows.items()
        }
        found.append(Table(title, {name: row for name, row in known.items() if row}))
    return [table for table in found if table.cells]


def side_by_side(result: Evaluation) -> Iterator[Grid]:
    """The same figures of one evaluation, with a column for each model. A table of any rivals follows."""
    entries = [Entry("baseline", result.baseline, None)] if result.baseline else []
    report = Report("", result, [*entries, Entry("model", result.model, result)], result.context or 0)
    found, rows = {table.title: table for table in tables(report)}, []
    summary = found.pop(SUMMARY, None)
    for table in found.values():
        for column, ours in table.cells.get("model", {}).items():
            theirs = table.cells.get("baseline", {}).get(column, Cell(column, None))
            rows.append(
                [column, ours.figure, *([theirs.figure, _beside(ours, theirs)] if result.baseline else [])]
            )
    yield ["", "Model", *(["Baseline", "Ratio or error bar"] if result.baseline else [])], rows
    if summary and result.rivals:
        columns = [column for column in summary.columns if column not in ("Cache", "Verdict")]
        yield (
            ["", *columns],
            [[name, *(str(row.get(c, "")) for c in columns)] for name, row in summary.cells.items()],
        )


def _beside(ours: Cell, theirs: Cell) -> str:
    if ours.has_ratio and isinstance(ours.value, int | float) and isinstance(theirs.value, int | float):
        return f"{ours.value / theirs.value:,.2f}x" if theirs.value else ours.note
    return ours.note


def _bar(interval: Interval | None, style: str) -> str:
    return f"{style.format(interval.low)} to {style.format(interval.high)}" if interval else ""


def _summary(report: Report, entry: Entry) -> Iterator[Cell]:
    recall = next((each for each in entry.measured.recall or [] if each.length == report.context), None)
    kl, verdict = (entry.compared.worst_kl, entry.compared.verdict) if entry.compared else (None, None)
    yield from _headline(entry.bytes_at(report.context), report.cache_share(entry), kl, recall)
    yield Cell("Verdict", verdict.decision if verdict else None)


def _headline(cache_bytes: int, share: float, kl: float | None, recall: Recall | None) -> Iterator[Cell]:
    yield Cell("Cache", cache_bytes, format_bytes)
    yield Cell("Share", share, "{:.1%}".format)
    yield Cell("Worst KL", kl, DECIMAL)
    if recall:
        yield Cell("Facts recalled", recall.passkey, SHARE)
        yield Cell("Their log-probability", recall.log_probability, "{:.2f}".format)


def _kinds(kls: dict[str, float], bars: dict[str, Interval]) -> Iterator[Cell]:
    return (Cell(f"KL, {name}", kl, DECIMAL, _bar(bars.get(name), "{:.3f}")) for name, kl in kls.items())


def _own_kinds(_: Report, entry: Entry) -> Iterator[Cell]:
    return _kinds(entry.compared.kl_by_kind, entry.compared.kl_intervals) if entry.compared else iter(())


def _quality(_: Report, entry: Entry) -> Iterator[Cell]:
    yield Cell("Perplexity", entry.measured.perplexity, "{:,.2f}".format, has_ratio=True)
    if entry.compared:
        yield Cell("KL", entry.compared.kl, DECIMAL)
        yield Cell("KL, worst sequence", entry.compared.worst_window_kl, DECIMAL)
        yield Cell("Top-1 agreement", entry.compared.top1_agreement, "{:.1%}".format)
        yield Cell("KL, 99th percentile", entry.compared.kl_p99, DECIMAL)
        yield Cell("32 greedy tokens agree", entry.compared.greedy_agreement, SHARE)


def _recoveries(_: Report, entry: Entry) -> Iterator[Cell]:
    found = (
        {"Model-labelled questions": entry.compared.reading, **entry.compared.task_recovery}
        if entry.compared
        else {}
    )
    for name, each in found.items():
        if each and each.share:
            yield Cell(f"{name}, kept", each.share.value, SHARE, _bar(each.share, "{:.0%}"))
            yield Cell(f"{name}, lost and won", f"{each.lost} and {each.won} of {each.examples}")


def _recall(report: Report, entry: Entry) -> Iterator[Cell]:
    silent = {kept.length: kept.says_nothing for kept in report.evaluation.recall_kept}
    by_length = {kept.length: kept for kept in entry.compared.recall_kept} if entry.compared else {}
    for found in entry.measured.recall or []:
        notes, at = dict.fromkeys(silent.get(found.length, []), "says nothing"), f"at {found.length:,}"
        if kept := by_length.get(found.length):
            notes = {
                kept.probe: _bar(kept.share, "{:.2f}x"),
                "answers": _bar(kept.log_probability_change, "{:+.2f}"),
            } | notes
        yield Cell(f"Passkey {at}", found.passkey, SHARE, notes.get("facts", ""))
        for task, share in found.by_task.items():
            yield Cell(f"{task.capitalize()} {at}", share, SHARE, notes.get(task, ""))
        yield Cell(f"Log-probability {at}", found.log_probability, "{:.2f}".format, notes.get("answers", ""))
        yield Cell(f"Copy {at}", found.copy, SHARE, notes.get("copying", ""))


def _chat(_: Report, entry: Entry) -> Iterator[Cell]:
    kinds = (CHAT, "Turns", entry.measured.chat), (LONG_REPLIES, "Long replies", entry.measured.long_replies)
    for name, replies, chat in kinds:
        changes = entry.compared.reply_changes.get(name, {}) if entry.compared else {}
        if chat:
            yield Cell(f"{replies} that end", chat.ended, SHARE, _bar(changes.get("ended"), "{:+.0%}"))
            yield Cell(f"{replies} that loop", chat.looped, SHARE, _bar(changes.get("looped"), "{:+.0%}"))
    if chat := entry.measured.long_replies:
        yield Cell("The longest, tokens", chat.longest)


def _tasks(report: Report, entry: Entry) -> Iterator[Cell]:
    limit = f", first {count:,}" if (count := report.evaluation.task_limit) else ""
    for task, scores in (entry.measured.tasks or {}).items():
        yield from (
            Cell(f"Task {task}, {name}{limit}", score, "{:.3f}".format) for name, score in scores.items()
        )


def _sizes(report: Report, entry: Entry) -> Iterator[Cell]:
    """As they were measured, in the run's dtype."""
    measured = entry.measured
    sizes = {
        f"Cache at {report.context:,} in {report.evaluation.dtype}": measured.cache_bytes,
        "Cache a token": measured.cache_bytes_per_token,
        "Cache a source token": measured.cache_bytes_per_source_token,
        "Fixed state": measured.state_bytes,
    }
    yield Cell("Parameters", measured.parameters or None, has_ratio=True)
    yield from (Cell(label, size or None, format_bytes, has_ratio=True) for label, size in sizes.items())


def _loads(
    label: str, key: str, style: Callable[[float], str], report: Report, entry: Entry
) -> Iterator[Cell]:
    for load in entry.measured.loads or []:
        value = "out of memory" if load.out_of_memory else getattr(load, key)
        yield Cell(f"{label} at {load.context:,} x {load.batch_size}", value, style, has_ratio=True)
    if not entry.measured.loads:  # an encoder-decoder is timed at one size
        yield Cell(label, getattr(entry.measured, key, None), style, has_ratio=True)


def _memory(report: Report, entry: Entry) -> Iterator[Cell]:
    if report.evaluation.device.startswith("cuda"):
        yield from _loads("Peak memory", "peak_memory_bytes", format_bytes, report, entry)
    yield Cell("Largest batch", entry.measured.largest_batch, has_ratio=True)


_SECTIONS: dict[str, Callable[[Report, Entry], Iterator[Cell]]] = {
    SUMMARY: _summary,
    BY_KIND: _own_kinds,
    "On the short sequences": _quality,
    "Recall": _recall,
    "Chat": _chat,
    "Tasks": _tasks,
    "Beside the baseline's answers": _recoveries,
    "Sizes": _sizes,
    "Decoding": partial(_loads, "Decode, tokens/s", "decode_tokens_per_second", RATE),
    "Prefill": partial(_loads, "Prefill, tokens/s", "prefill_tokens_per_second", COUNT),
    "Device memory": _memory,
}
_RIVAL_SECTIONS: dict[str, Callable[[Rival], Iterator[Cell]]] = {
    SUMMARY: lambda rival: _headline(rival.cache_bytes, rival.cache_share, rival.worst_kl, rival.recall),
    BY_KIND: lambda rival: _kinds(rival.kl_by_kind, {}),
}
