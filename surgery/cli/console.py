"""Lines and tables, on stdout."""

from rich import box
from rich.console import Console
from rich.table import Table

# Names, paths and generated text are text, never markup.
_console = Console(markup=False, highlight=False, emoji=False)


def line(text: str) -> None:
    _console.print(text.encode(errors="backslashreplace").decode(), soft_wrap=True)  # a path may not be UTF-8


def table(headers: list[str], rows: list[list[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        grid.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    _console.print(grid)
