"""Progress and notices, on stderr."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from surgery.common.units import format_duration

Element = TypeVar("Element")
LOG_EVERY_SECONDS = 30

# Model names and paths are text, never markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Control characters are escaped, so that a name cannot drive the terminal. A path may not be UTF-8."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    _console.print(printable(message), soft_wrap=True)


def silence() -> None:
    """For every process of a launch but the first."""
    _console.quiet = True


@contextmanager
def progress(total: float, description: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount of work done.

    A terminal gets a bar, and a log gets lines.
    """
    if _console.is_terminal:
        title = TextColumn(printable(description).replace("{", "{{").replace("}", "}}"), markup=False)
        columns = title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        # One layer of a large model can outlast the default 30 seconds of history.
        with Progress(*columns, console=_console, transient=True, speed_estimate_period=86_400) as bar:
            yield partial(bar.advance, bar.add_task("", total=total))
        return

    say(f"{description}...")
    started = logged = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, logged
        done, now = done + amount, time.monotonic()
        if now - logged >= LOG_EVERY_SECONDS and 0 < done < total:
            say(
                f"{description}: {done / total:.0%}, "
                f"{format_duration((now - started) * (total / done - 1))} left"
            )
            logged = now

    yield advance


def track(
    items: Sequence[Element], description: str, work: Callable[[Element], float] = lambda _: 1
) -> Iterator[Element]:
    with progress(sum(map(work, items)), description) as advance:
        for item in items:
            yield item
            advance(work(item))
