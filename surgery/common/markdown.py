"""Escape text for Markdown."""

import re


def code(text: str) -> str:
    """For a paragraph. A table's cell would end at a bar."""
    fence = _fence(text, 1)
    return f"{fence} {_one_line(text)} {fence}" if "`" in text else f"`{_one_line(text)}`"


def text(words: str) -> str:
    """For anywhere, a table's cell too."""
    return re.sub(r"[][\\`*_<>|&#!~$@:]", r"\\\g<0>", _one_line(words))


def block(language: str, lines: list[str]) -> str:
    fence = _fence("".join(lines), 3)
    return "\n".join([fence + language, *map(_one_line, lines), fence])


def table(headers: list[str], rows: list[list[str]]) -> str:
    """Its cells are Markdown."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
