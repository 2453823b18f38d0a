"""Results as people read them, on stdout."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from surgery.progress import say
from surgery.units import format_bytes, format_duration

if TYPE_CHECKING:
    from surgery.api import RecipeList
    from surgery.calibration.report import Calibration
    from surgery.conversion import Conversion
    from surgery.estimation import Estimate
    from surgery.evaluation.comparison import Evaluation
    from surgery.exporting.stage import Export
    from surgery.hub.push import Push
    from surgery.inspection import Inspection
    from surgery.modeling.latent_shape import LatentShape
    from surgery.modeling.linear_shape import LinearShape
    from surgery.pipeline import Run
    from surgery.uptraining import Uptraining

# Names, paths and generated text are text, never markup.
_console = Console(markup=False, highlight=False, emoji=False)


def show(result: Any) -> None:
    # By name: importing the result types would import torch.
    _RENDERERS[type(result).__name__](result)


def _line(text: str) -> None:
    _console.print(text, soft_wrap=True)


def _table(headers: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console.print(table)


def _inspection(result: "Inspection") -> None:
    window = f", sliding window {result.sliding_window:,}" if result.sliding_window else ""
    _line(
        f"{result.model}: {result.family}, {result.attention}, {result.layers} layers, {result.query_heads} "
        f"query heads, {result.kv_heads} K/V heads of size {result.head_dim}{window}"
    )
    headers = [
        "--groups",
        "Kind",
        "Cache a token",
        f"At {result.context:,} x {result.batch_size}",
        "Parameters saved",
    ]
    parallel = result.tensor_parallel > 1
    rows = []
    for option in (result.current, *result.options):
        per_gpu = format_bytes(option.cache_bytes_per_gpu) if option.cache_bytes_per_gpu else "will not load"
        rows.append(
            [
                f"{option.groups}{' (now)' if option is result.current else ''}",
                option.attention,
                format_bytes(option.cache_bytes_per_token),
                format_bytes(option.cache_bytes),
                f"{option.parameters_saved:,}",
                *[per_gpu] * parallel,
            ]
        )
    _table(headers + [f"On each of {result.tensor_parallel} GPUs"] * parallel, rows)
    kind = "is a stock checkpoint" if result.stock_output else "loads with trust_remote_code=True"
    _line(f"Cache in {result.dtype}. A converted model {kind}.")
    _latent(result.latent)
    if result.linear_layers:
        _linear_layers(result.linear_layers)
        _line(f"Beside that cache, each sequence has a fixed state of {format_bytes(result.state_bytes)}.")


def _linear_layers(shapes: "dict[int, LinearShape]") -> None:
    for shape in dict.fromkeys(shapes.values()):
        layers = ", ".join(str(layer) for layer in shapes if shapes[layer] == shape)
        _line(
            f"Linear layers {layers}: {shape.mixer}, {shape.query_heads} query and {shape.key_heads} key "
            f"heads of size {shape.key_dim}, {shape.value_heads} value heads of size {shape.value_dim}."
        )


def _latent(shape: "LatentShape | None") -> None:
    if shape:
        _line(
            f"All heads share a latent of {shape.latent_dim} and a rotary key of {shape.rope_dim}. "
            "Under tensor parallelism, every GPU holds the whole of them."
        )


def _break_even(tokens: int | None) -> None:
    if tokens is not None:
        _line(f"The linear layers save memory past {tokens:,} tokens of context.")


def _conversion(result: "Conversion", suggest_eval: bool = True) -> None:
    if result.estimate:
        _line(f"Would write {result.output} ({result.method})")
    else:
        _line(f"Wrote {result.output} ({result.method}, {format_duration(result.seconds)})")
    shapes, linear = (result.before, result.after), result.after.linear_layers
    _table(
        ["", "Before", "After"],
        [
            [
                "K/V heads",
                *(f"{s.kv_heads} ({s.attention})" if s.cache_bytes_per_token else "none" for s in shapes),
            ],
            [
                f"Cache a token, {result.dtype}",
                *(format_bytes(shape.cache_bytes_per_token) for shape in shapes),
            ],
            *[["Fixed state", *(format_bytes(shape.state_bytes) for shape in shapes)]] * bool(linear),
        ],
    )
    before, after = (shape.cache_bytes_per_token for shape in shapes)
    cache = (
        "does not grow"
        if not after
        else "is the same"
        if before == after
        else f"is {before / after:.3g}x smaller"
    )
    parameters = f"{abs(result.parameters_saved):,} {'more' if result.parameters_saved < 0 else 'fewer'}"
    loading = (
        "Load it with trust_remote_code=True." if result.trust_remote_code else "It is a stock checkpoint."
    )
    _line(f"The cache {cache}, with {parameters} parameters. {loading}")
    if route := result.export:
        _line(
            f"`surgery export` can rewrite it as stock {route.model_type}."
            if route.model_type
            else f"It does not export to a stock architecture. {route.obstacle}"
        )
    _linear_layers(linear)
    _latent(result.after.latent)
    _break_even(result.break_even_tokens)
    if result.calibration and (ranking := result.calibration.ranking):
        _table(
            ["Layer", "KL without its far attention", "On recall", "Swapped"],
            [
                [str(r.layer), f"{r.kl:.4f}", f"{r.recall_kl:.4f}", "yes" * (r.layer in linear)]
                for r in ranking
            ],
        )
    if result.calibration:
        _calibration(result.calibration)
    if result.estimate:
        _estimate(result.estimate)
    elif suggest_eval:
        _line(f"Measure it: {shlex.join(['surgery', 'eval', result.output, '--baseline', result.model])}")
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _calibration(result: "Calibration") -> None:
    _line(
        f"On {result.held_out_tokens:,} tokens kept aside from {result.data}: KL {result.kl:.3f} "
        f"(worst window {result.worst_window_kl:.3f}), perplexity {result.perplexity:,.2f} against the "
        f"source's {result.source_perplexity:,.2f}. Expect other kinds of text to lose more."
    )


def _uptraining(result: "Uptraining", suggest_eval: bool = True) -> None:
    work = f"{result.objective}, {result.steps:,} steps of {result.batch_size} x {result.seq_len:,} tokens"
    if result.estimate:
        _line(f"Would write {result.output} ({work})")
        _estimate(result.estimate)
    if training := result.training:
        _line(f"Wrote {result.output} ({work}, {format_duration(result.seconds)})")
        ends = training.before, training.after
        rows = [["Perplexity", *(f"{end.perplexity:,.2f}" for end in ends)]]
        if result.teacher:
            rows[0].append(f"{training.teacher_perplexity:,.2f}")
            rows.append(["KL, nats a token", *(f"{end.kl:.4f}" for end in ends)])
        _table(["", "Before", "After", *["Teacher"] * bool(result.teacher)], rows)
        _line(f"On {training.held_out_tokens:,} tokens kept aside from {training.data}.")
        if suggest_eval:
            baseline = result.teacher or result.model
            _line(f"Measure it: {shlex.join(['surgery', 'eval', result.output, '--baseline', baseline])}")
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _estimate(result: "Estimate") -> None:
    rows = [
        ["Download", format_bytes(result.download_bytes)],
        ["Disk, at most", format_bytes(result.disk_bytes)],
        ["Memory", format_bytes(result.memory_bytes)],
    ]
    if result.device_memory_bytes:
        rows.append([f"Memory on {result.device}", format_bytes(result.device_memory_bytes)])
    rows.append(["Time, after the download", format_duration(result.seconds)])
    _table(["", "Estimate"], rows)


def _evaluation(result: "Evaluation") -> None:
    models = {"Model": result.model} | ({"Baseline": result.baseline} if result.baseline else {})
    for role, measured in models.items():
        _line(f"{role}: {measured.name}")
    amount = "pairs" if result.model.cache_bytes_per_source_token else f"x {result.seq_len:,} tokens"
    _line(f"{result.windows} {amount} of {result.data}, on {result.device} in {result.dtype}")

    def row(label: str, key: str, style: Callable[[float], str]) -> list[list[str]]:
        values = [getattr(measured, key) for measured in models.values()]
        if not any(values):
            return []
        ratio = [f"{values[0] / values[1]:,.2f}x" if values[1] else ""] if result.baseline else []
        return [[label, *map(style, values), *ratio]]

    rows = row("Perplexity", "perplexity", "{:,.2f}".format)
    if result.baseline:
        rows.append(["KL, nats a token", f"{result.kl:.4f}"])
        rows.append(["KL, worst window", f"{result.worst_window_kl:.4f}"])
        rows.append(["Top-1 agreement", f"{result.top1_agreement:.1%}"])
    for place, probed in enumerate(result.model.recall or []):
        for probe in ("passkey", "copy"):
            if getattr(probed, probe) is not None:
                found = [getattr((measured.recall or [])[place], probe) for measured in models.values()]
                rows.append([f"{probe.title()} at {probed.length:,}", *map("{:.0%}".format, found)])
    rows += row("Parameters", "parameters", "{:,}".format)
    rows += row("Cache a token", "cache_bytes_per_token", format_bytes)
    rows += row("Cache a source token", "cache_bytes_per_source_token", format_bytes)
    rows += row("Fixed state", "state_bytes", format_bytes)
    rows += row("Prefill, tokens/s", "prefill_tokens_per_second", "{:,.0f}".format)
    rows += row("Decode, tokens/s", "decode_tokens_per_second", "{:,.1f}".format)
    _table(["", *models, *["Ratio"] * bool(result.baseline)], rows)
    _break_even(result.break_even_tokens)
    if result.prompt:
        _line(f"Prompt: {result.prompt!r}")
        for role, measured in models.items():
            _line(f"{role}: {measured.sample!r}")


def _export(result: "Export") -> None:
    _line(f"Wrote {result.gguf or result.output} ({result.model_type}, {format_duration(result.seconds)})")
    if result.gaps:
        _table(
            ["Against the unexported model, in", "Largest logit gap", "KL", "KL allowed"],
            [
                [g.dtype, *map("{:.1e}".format, (g.largest_logit_gap, g.kl, g.allowed_kl))]
                for g in result.gaps
            ],
        )
    if result.gguf:
        _line("llama.cpp reads the same token ids from it, and any chat template is whole.")


def _push(result: "Push") -> None:
    rows = [[name, format_bytes(size)] for name, size in result.files.items()]
    _table(["File", "Size"], rows + [[name, "delete"] for name in result.deleted])
    _line(f"Pushed: {result.url}" if result.url else f"Would push to {result.repo_id}, {result.revision}.")


def _run(result: "Run") -> None:
    if result.conversion:
        _conversion(result.conversion, suggest_eval=not (result.evaluations or result.uptrainings))
    for widening in result.widenings:
        _line("")
        _conversion(widening, suggest_eval=False)
    for uptraining in result.uptrainings:
        _line("")
        _uptraining(uptraining, suggest_eval=not result.evaluations)
    for evaluation in result.evaluations:
        _line("")
        _evaluation(evaluation)
    if result.push:
        _push(result.push)


def _recipes(result: "RecipeList") -> None:
    width = max(len(recipe.name) for recipe in result.recipes)
    for recipe in result.recipes:
        _line(f"{recipe.name:{width}}  {recipe.description}")


_RENDERERS: dict[str, Callable[[Any], None]] = {
    "Inspection": _inspection,
    "Conversion": _conversion,
    "Uptraining": _uptraining,
    "Evaluation": _evaluation,
    "Export": _export,
    "Push": _push,
    "Run": _run,
    "RecipeList": _recipes,
}
