"""Write a report's files. No torch."""

import csv
from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from surgery.checkpoint.files import RECORD
from surgery.checkpoint.output import list_files
from surgery.common import markdown
from surgery.common.json_yaml import as_json, write_json
from surgery.provenance import record as provenance
from surgery.reporting.card import verdict_markdown
from surgery.reporting.entries import Report
from surgery.reporting.plots import Plot, plots
from surgery.reporting.tables import Table, tables

PAGE = "report.html"


def write_report(folder: Path, report: Report, result: Any, verb: str) -> None:
    """Both have been made public. The record comes last, so that it lists all that is in `folder`."""
    pictures, figures = plots(report), tables(report)
    for plot in pictures:
        (folder / plot.file).write_bytes(plot.png)
    (folder / PAGE).write_text(_page(report, pictures, figures), encoding="utf-8")
    (folder / "report.md").write_text(
        "\n\n".join(_markdown(report, pictures, figures)) + "\n", encoding="utf-8"
    )
    _write_csv(folder / "report.csv", report, figures)
    write_json(folder / "report.json", as_json(result))
    write_json(
        folder / RECORD,
        {"format_version": provenance.FORMAT_VERSION, "report": verb, "files": list_files(folder)},
    )


def _samples(report: Report) -> Iterator[tuple[str, str, dict[str, str]]]:
    """A title, a prompt, and what each entry wrote."""
    measured = {entry.name: entry.measured for entry in report.entries}
    if report.evaluation.prompt:
        yield (
            "Continuations",
            report.evaluation.prompt,
            {name: each.sample or "" for name, each in measured.items()},
        )
    if (chat := report.evaluation.model.chat) and chat.prompt:
        yield "Replies", chat.prompt, {name: each.chat.reply for name, each in measured.items() if each.chat}


def _commands(report: Report) -> dict[str, str]:
    return {entry.name: entry.command for entry in report.entries if entry.command and not entry.fp8_cache}


def _page(report: Report, pictures: list[Plot], figures: list[Table]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(files("surgery.reporting").joinpath("page.html").read_text("utf-8"))
    parts = {"plots": pictures, "tables": figures, "samples": _samples(report), "commands": _commands(report)}
    return template.render(report=report, base64=b64encode, **parts)


def _markdown(report: Report, pictures: list[Plot], figures: list[Table]) -> Iterator[str]:
    text = markdown.text
    yield f"# {text(report.title)}"
    yield from [text(report.choice)] if report.choice else []
    yield from verdict_markdown(report.verdict) if report.verdict else []
    yield from [markdown.block("sh", [report.command])] if report.command else []
    yield text(report.method)
    yield from (f"**{text(name)} failed.** {text(error)}" for name, error in report.failures.items())
    for table in figures:
        yield f"## {table.title}"
        yield markdown.table(["", *map(text, table.columns)], [list(map(text, row)) for row in table.rows])
    yield from (f"![{plot.title}]({plot.file})" for plot in pictures)
    for title, prompt, texts in _samples(report):
        yield f"## {title}"
        for name, written in {"Prompt": prompt, **texts}.items():
            yield from (f"{text(name)}:", markdown.block("text", written.splitlines()))
    if commands := _commands(report):
        yield from ("## Commands", markdown.block("sh", list(commands.values())))
    yield "## Hardware and versions"
    yield "\n".join(f"- {name}: {text(value)}" for name, value in report.evaluation.machine.items())


def _write_csv(path: Path, report: Report, figures: list[Table]) -> None:
    """Bare numbers: bytes, shares of 1 and tokens a second. Every text in it starts with our own words."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["Name", *(column for table in figures for column in table.columns)])
        writer.writeheader()
        for entry in report.entries:
            cells = (cell for table in figures for cell in table.cells.get(entry.name, {}).values())
            writer.writerow({"Name": entry.name} | {cell.column: cell.value for cell in cells})
