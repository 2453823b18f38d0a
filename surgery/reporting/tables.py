"""A report's figures as rows, which the terminal, the page, Markdown and CSV all show. No torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from surgery.common.units import format_bytes
from surgery.reporting.entries import Entry, Report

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
        found.append(Table(title, {name: row for name, row in rows.items() if row}))
    return [table for table in found if table.cells]


def _quality(report: Report, entry: Entry) -> Iterator[Cell]:
    yield Cell("Cache", entry.bytes_at(report.context), format_bytes)
    yield Cell("Share", report.cache_share(entry), "{:.1%}".format)
    yield Cell("Perplexity", entry.measured.perplexity, "{:,.2f}".format)
    if entry.compared:
        yield Cell("KL", entry.compared.kl, DECIMAL)
        yield Cell("Top-1 agreement", entry.compared.top1_agreement, "{:.1%}".format)


def _recall(_: Report, entry: Entry) -> Iterator[Cell]:
    for probe in ("copy", "passkey"):
        for found in entry.measured.recall or []:
            yield Cell(f"{probe.title()} at {found.length:,}", getattr(found, probe), SHARE)


def _chat(_: Report, entry: Entry) -> Iterator[Cell]:
    if chat := entry.measured.chat:
        yield Cell("Turns that end", chat.ended, SHARE)
        yield Cell("Turns that loop", chat.looped, SHARE)
        yield Cell("KL on replies", entry.compared.reply_kl if entry.compared else None, DECIMAL)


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
    "Quality and cache": _quality,
    "Recall": _recall,
    "Chat": _chat,
    "Tasks": _tasks,
    "Decoding, tokens a second": _loads("Decode", "decode_tokens_per_second", RATE),
    "Prefill, tokens a second": _loads("Prefill", "prefill_tokens_per_second", "{:,.0f}".format),
    "Device memory": _memory,
}
