"""Progress and notices, on stderr."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Element = TypeVar("Element")

# Model names and paths are text, never markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    _console.print(message, soft_wrap=True)


def silence() -> None:
    """For every process of a launch but the first."""
    _console.quiet = True


def track(items: Sequence[Element], description: str) -> Iterator[Element]:
    """Iterate behind a progress bar. Logs and pipes get one line instead."""
    if not _console.is_terminal:
        say(f"{description}...")
        yield from items
        return
    columns = TextColumn(description, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # One layer of a large model can outlast the default 30 seconds of history.
    with Progress(*columns, console=_console, transient=True, speed_estimate_period=86_400) as bar:
        yield from bar.track(items)
