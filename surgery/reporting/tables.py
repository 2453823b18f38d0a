"""A report's figures as rows, which the terminal, the page, Markdown and CSV all show. No torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from surgery.common.units import format_bytes
from surgery.reporting.entries import Entry, Report
from surgery.results.evaluation import Recall, Rival

SUMMARY, BY_KIND = "Cache and quality", "KL by kind of text"
DECIMAL, SHARE, RATE = "{:.4f}".format, "{:.0%}".format, "{:,.1f}".format


@dataclass(frozen=True)
class Cell:
    column: str
    value: float | str | None
    style: Callable[[float], str] = "{:,}".format

    def __str__(self) -> str:
        return (
            self.value
            if isinstance(self.value, str)
            else ""
            if self.value is None
            else self.style(self.value)
        )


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
    """Without the columns, rows and tables that nothing was measured for."""
    found = []
    for title, cells in _SECTIONS.items():
        rows = {
            entry.name: {cell.column: cell for cell in cells(report, entry) if cell.value is not None}
            for entry in report.entries
        }
        if rival_cells := _RIVAL_SECTIONS.get(title):
            for name, rival in report.rivals.items():
                rows[name] = {cell.column: cell for cell in rival_cells(rival) if cell.value is not None}
        found.append(Table(title, {name: row for name, row in rows.items() if row}))
    return [table for table in found if table.cells]


def _summary(report: Report, entry: Entry) -> Iterator[Cell]:
    yield Cell("Cache", entry.bytes_at(report.context), format_bytes)
    yield Cell("Share", report.cache_share(entry), "{:.1%}".format)
    yield Cell("Worst KL", entry.compared.worst_kl if entry.compared else None, DECIMAL)
    yield from _facts(next((r for r in entry.measured.recall or [] if r.length == report.context), None))
    if entry.compared and entry.compared.verdict:
        yield Cell("Verdict", entry.compared.verdict.decision)


def _rival_summary(rival: Rival) -> Iterator[Cell]:
    yield Cell("Cache", rival.cache_bytes, format_bytes)
    yield Cell("Share", rival.cache_share, "{:.1%}".format)
    yield Cell("Worst KL", rival.worst_kl, DECIMAL)
    yield from _facts(rival.recall)


def _facts(recall: Recall | None) -> Iterator[Cell]:
    if recall:
        yield Cell("Facts recalled", recall.passkey, SHARE)
        yield Cell("Their log-probability", recall.log_probability, "{:.2f}".format)


def _kinds(_: Report, entry: Entry) -> Iterator[Cell]:
    for name, kl in entry.compared.kl_intervals.items() if entry.compared else []:
        bars = f" ({kl.low:.3f} to {kl.high:.3f})"
        yield Cell(f"KL, {name}", kl.value, ("{:.3f}" + bars).format)


def _rival_kinds(rival: Rival) -> Iterator[Cell]:
    return (Cell(f"KL, {name}", kl, "{:.3f}".format) for name, kl in rival.kl_by_kind.items())


def _quality(_: Report, entry: Entry) -> Iterator[Cell]:
    yield Cell("Perplexity", entry.measured.perplexity, "{:,.2f}".format)
    if entry.compared:
        yield Cell("KL", entry.compared.kl, DECIMAL)
        yield Cell("Top-1 agreement", entry.compared.top1_agreement, "{:.1%}".format)


def _recall(report: Report, entry: Entry) -> Iterator[Cell]:
    silent = {kept.length: kept.says_nothing for kept in report.evaluation.recall_kept}
    for found in entry.measured.recall or []:
        shares = {("Passkey", "facts"): found.passkey, ("Copy", "copying"): found.copy}
        shares |= {(task.capitalize(), task): share for task, share in found.by_task.items()}
        for (label, probe), share in shares.items():
            mark = " (says nothing)" * (probe in silent.get(found.length, []))
            yield Cell(f"{label} at {found.length:,}", share, ("{:.0%}" + mark).format)


def _chat(_: Report, entry: Entry) -> Iterator[Cell]:
    if chat := entry.measured.chat:
        yield Cell("Turns that end", chat.ended, SHARE)
        yield Cell("Turns that loop", chat.looped, SHARE)
        yield Cell("KL on replies", entry.compared.reply_kl if entry.compared else None, DECIMAL)
    if chat := entry.measured.long_replies:
        yield Cell("Long replies that end", chat.ended, SHARE)
        yield Cell("Long replies that loop", chat.looped, SHARE)
        yield Cell("The longest, tokens", chat.longest)


def _tasks(_: Report, entry: Entry) -> Iterator[Cell]:
    for task, scores in (entry.measured.tasks or {}).items():
        yield from (
            Cell(f"Task {task}, {metric}", value, "{:.3f}".format) for metric, value in scores.items()
        )


def _loads(label: str, key: str, style: Callable[[float], str]) -> Callable[[Report, Entry], Iterator[Cell]]:
    def cells(report: Report, entry: Entry) -> Iterator[Cell]:
        if key != "peak_memory_bytes" or report.evaluation.device.startswith("cuda"):
            for load in entry.measured.loads or []:
                value = "out of memory" if load.out_of_memory else getattr(load, key)
                yield Cell(f"{label} at {load.context:,} x {load.batch_size}", value, style)

    return cells


def _memory(report: Report, entry: Entry) -> Iterator[Cell]:
    yield from _loads("Peak", "peak_memory_bytes", format_bytes)(report, entry)
    yield Cell("Largest batch", entry.measured.largest_batch)


_SECTIONS: dict[str, Callable[[Report, Entry], Iterator[Cell]]] = {
    SUMMARY: _summary,
    BY_KIND: _kinds,
    "On the short sequences": _quality,
    "Recall": _recall,
    "Chat": _chat,
    "Tasks": _tasks,
    "Decoding, tokens a second": _loads("Decode", "decode_tokens_per_second", RATE),
    "Prefill, tokens a second": _loads("Prefill", "prefill_tokens_per_second", "{:,.0f}".format),
    "Device memory": _memory,
}

_RIVAL_SECTIONS = {SUMMARY: _rival_summary, BY_KIND: _rival_kinds}
