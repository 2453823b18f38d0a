"""Lines and tables, on stdout."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from surgery.common.progress import printable

# Names, paths and generated text are text, never markup.
_console = Console(markup=False, highlight=False, emoji=False)


def line(text: str) -> None:
    _console.print(printable(text), soft_wrap=True)


def table(headers: list[str], rows: list[list[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        grid.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    _console.print(grid)


def records(rows: Sequence[Mapping[str, str | None]]) -> None:
    """The keys are the headers. A column that has no value is left out, and so is an empty table."""
    if headers := [key for key in next(iter(rows), {}) if any(row[key] is not None for row in rows)]:
        table(headers, [[row[key] or "" for key in headers] for row in rows])
