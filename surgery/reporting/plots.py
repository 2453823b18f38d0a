"""A report's plots, as PNG. No torch."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from surgery.reporting.entries import Entry, Report
from surgery.settings.measuring import DEFAULT_MAX_KL

# Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = {
    "source": "#333333",
    "fit": "#0072b2",
    "MLA": "#009e73",
    "linear": "#cc79a7",
    "mean": "#d55e00",
    "windowed": "#56b4e9",
    "planned": "#785ef0",
}
OTHER_COLOUR = "#e69f00"
DASHES, MARKERS = ("-", "--", ":", "-."), "os^Dv"
LEAST_KL = 1e-4  # a logarithmic axis has no 0

Series = list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    file: str
    title: str
    png: bytes


def plots(report: Report) -> list[Plot]:
    """Those that have anything to show."""
    found = []
    for name, (title, draw) in _PLOTS.items():
        figure = Figure(figsize=(7.5, 4), layout="constrained")
        axes = figure.subplots()
        draw(axes, report)
        if axes.lines:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            figure.legend(loc="outside right upper", frameon=False, fontsize="small")
            figure.savefig(png := io.BytesIO(), format="png", dpi=120)
            found.append(Plot(f"{name}.png", title, png.getvalue()))
    return found


def _styled(report: Report) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """An FP8 entry follows its plain one, and has the same style with a hollow marker."""
    seen: Counter[str] = Counter()
    for entry in report.entries:
        if not entry.fp8_cache:
            seen[entry.series] += 1
        place, colour = max(0, seen[entry.series] - 1), COLOURS.get(entry.series, OTHER_COLOUR)
        shape = {"marker": MARKERS[place % len(MARKERS)], "linestyle": DASHES[place % len(DASHES)]}
        yield entry, shape | {"color": colour, "markerfacecolor": "none" if entry.fp8_cache else colour}


def _point(report: Report, entry: Entry) -> tuple[float, float]:
    return report.cache_share(entry), max((entry.compared and entry.compared.worst_kl) or 0, LEAST_KL)


def _quality(axes: Any, report: Report) -> None:
    for entry, style in _styled(report):
        if entry.compared and entry.compared.worst_kl is not None:
            point = _point(report, entry)
            label = None if entry.fp8_cache and entry.series != "source" else entry.name
            axes.plot(
                *point, **style | {"linestyle": "none"}, markersize=8, label=label or _unlisted(report, entry)
            )
            if entry.name == report.best:
                axes.plot(
                    *point, "o", color="black", markerfacecolor="none", markersize=16, label="the choice"
                )
    planned = [e for e in report.entries if e.series == "planned" and e.compared and not e.fp8_cache]
    if len(planned) > 1:
        frontier = sorted(_point(report, entry) for entry in planned)
        axes.plot(*zip(*frontier, strict=True), color=COLOURS["planned"], linewidth=1)
    marks = {("baseline", 8): "P", ("baseline", 4): "X", ("model", 8): "+", ("model", 4): "x"}
    for (of, bits), mark in marks.items():
        if alike := [rival for rival in report.rivals.values() if (rival.of, rival.bits) == (of, bits)]:
            points = zip(*((each.cache_share, max(each.worst_kl, LEAST_KL)) for each in alike), strict=True)
            axes.plot(*points, mark, color=COLOURS["source"], markersize=8, label=f"{of} + {bits}-bit cache")
    if len(axes.lines) < 2:
        axes.clear()
        return
    limit = DEFAULT_MAX_KL if report.evaluation.max_kl is None else report.evaluation.max_kl
    axes.axhline(max(limit, LEAST_KL), color="grey", linestyle=":", label="the limit")
    hollow = " Hollow marks have an FP8 cache." if any(entry.fp8_cache for entry in report.entries) else ""
    axes.set(xlabel=f"Cache at {report.context:,} tokens.{hollow}", ylabel="KL on the worst kind of text")
    axes.set_yscale("log")
    axes.set_xlim(0, max(1, *map(report.cache_share, report.entries)) * 1.03)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )


def _unlisted(report: Report, entry: Entry) -> str | None:
    """The legend label of an FP8 entry that has no plain entry of its kind."""
    return None if any(e.series == entry.series and not e.fp8_cache for e in report.entries) else entry.name


def _lines(axes: Any, report: Report, series: Callable[[Entry], Series], **style: Any) -> None:
    for entry, own in _styled(report):
        hidden = entry.fp8_cache and entry.series != "source" and not _unlisted(report, entry)
        if not hidden and len(points := series(entry)) > 1:
            axes.plot(*zip(*points, strict=True), **own | style, label=entry.name)


def _by_doublings(axes: Any) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_locator=LogLocator(2), major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    axes.set_ylim(bottom=0)


def _memory(axes: Any, report: Report) -> None:
    """Only if a window or a state makes the saving depend on the context."""
    if all(entry.size.at(report.context) == report.context * entry.size.at(1) for entry in report.entries):
        return
    contexts = [report.context * step // 32 for step in range(33)]
    _lines(axes, report, lambda entry: [(n, entry.bytes_at(n) / 2**20) for n in contexts], markevery=[-1])
    axes.set(xlabel="Context, tokens", ylabel="Cache and state of a sequence, MiB", ylim=(0, None))


def _shapes(axes: Any, report: Report) -> None:
    """Only where layers differ."""

    def by_layer(entry: Entry) -> list[float]:
        return [
            growth * min(report.context, window or report.context) / 2**20
            for growth, window in entry.size.layers
        ]

    if any(len(set(by_layer(entry))) > 1 for entry in report.entries):
        _lines(
            axes, report, lambda entry: list(enumerate(by_layer(entry))), drawstyle="steps-mid", markersize=3
        )
        axes.set(xlabel="Layer", ylabel=f"Cache at {report.context:,} tokens, MiB", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)


def _decoding(axes: Any, report: Report) -> None:
    loads = report.entries[0].measured.loads or []
    batch_size = Counter(load.batch_size for load in reversed(loads)).most_common(1)[0][0] if loads else 1

    def series(entry: Entry) -> Series:
        timed = [load for load in entry.measured.loads or [] if load.batch_size == batch_size]
        return [(load.context, speed) for load in timed if (speed := load.decode_tokens_per_second)]

    _lines(axes, report, series)
    axes.set(xlabel="Context, tokens", ylabel=f"Tokens a second, in a batch of {batch_size}")
    _by_doublings(axes)


def _errors(axes: Any, report: Report) -> None:
    _lines(axes, report, lambda entry: list(enumerate(entry.layer_errors)), markersize=3)
    axes.set(xlabel="Layer", ylabel="Relative error after the fit, held out", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)


_PLOTS: dict[str, tuple[str, Callable[[Any, Report], None]]] = {
    "quality": ("Quality against cache", _quality),
    "memory": ("Memory against context", _memory),
    "shapes": ("Cache by layer", _shapes),
    "decoding": ("Decode speed against context", _decoding),
    "layers": ("Error by layer", _errors),
}
