"""Print each verb's result, on stdout."""

import shlex
from collections.abc import Callable
from typing import Any

from surgery.cli.console import line, records, table
from surgery.cli.measurements import show_break_even, show_evaluation, show_sweep
from surgery.common.progress import say
from surgery.common.units import format_bytes, format_duration
from surgery.reporting.card import against_limit
from surgery.results.calibration import Calibration, SearchPoint
from surgery.results.conversion import Conversion
from surgery.results.estimate import Estimate
from surgery.results.evaluation import Evaluation, PlannedEvaluation
from surgery.results.export import Export, Push
from surgery.results.inspection import GroupOption, Inspection, OnPaper
from surgery.results.planning import PlannedLayer, Planning
from surgery.results.recipes import RecipeList, Run
from surgery.results.sweep import Sweep
from surgery.results.training import Uptraining


def show(result: Any) -> None:
    _RENDERERS[type(result)](result)


def _inspection(result: Inspection) -> None:
    if not (result.convertible or result.current.cache_bytes):
        line("\n".join(result.advice))
        return
    window = f", sliding window {result.sliding_window:,}" if result.sliding_window else ""
    line(
        f"{result.model}: {result.family}, {result.attention}, {result.layers} layers, {result.query_heads} "
        f"query heads, {result.kv_heads} K/V heads of size {result.head_dim}{window}"
    )

    def row(option: GroupOption) -> dict[str, str | None]:
        per_gpu = format_bytes(option.cache_bytes_per_gpu) if option.cache_bytes_per_gpu else "will not load"
        return {
            "--groups": f"{option.groups}{' (now)' if option is result.current else ''}",
            "Kind": option.attention,
            "Cache a token": format_bytes(option.cache_bytes_per_token),
            f"At {result.context:,} x {result.batch_size}": format_bytes(option.cache_bytes),
            "Parameters saved": f"{option.parameters_saved:,}",
            f"On each of {result.tensor_parallel} GPUs": per_gpu if result.tensor_parallel > 1 else None,
            "Sequences that fit": None if (count := option.sequences_that_fit) is None else f"{count:,}",
        }

    records(list(map(row, [result.current, *result.options])))
    records(list(map(_on_paper, result.on_paper)))
    kind = "is a stock checkpoint" if result.stock_output else "loads with trust_remote_code=True"
    line(f"Cache in {result.dtype}." + (f" With fewer K/V heads, it {kind}." if result.options else ""))
    rivals = (f"{format_bytes(size)} with the {name}" for name, size in result.rivals.items())
    line(f"With no conversion, it takes {' and '.join(rivals)}. Either also multiplies with a conversion.")
    for sentence in (*result.description, *result.advice):
        line(sentence)
    if result.state_bytes:
        line(f"Beside that cache, each sequence has a fixed state of {format_bytes(result.state_bytes)}.")


def _on_paper(each: OnPaper) -> dict[str, str | None]:
    return {
        "--max-cache": f"{100 * each.max_cache:g}%" if each.max_cache else "the source",
        "Served with": each.cache_dtype or "16 bits",
        "A sequence": format_bytes(each.cache_bytes),
        "Share": f"{each.cache_share:.1%}",
        "Sequences that fit": None if each.sequences_that_fit is None else f"{each.sequences_that_fit:,}",
    }


def _conversion(result: Conversion, suggest_eval: bool = True) -> None:
    for note in result.plan.notes if result.plan else []:
        line(note)
    _sizes(result)
    if result.exported:
        line(f"Its stock {result.exported.model_type} form is in {result.exported.output}.")
    elif result.export and result.export.model_type:
        line(f"`surgery export` can rewrite it as stock {result.export.model_type}.")
    elif result.export and not (result.serve and result.plan):
        line(f"It does not export to a stock architecture. {result.export.obstacle}")
    if result.plan:
        _planning(result.plan)
    for sentence in [] if result.plan else result.after.description:
        line(sentence)
    show_break_even(result.break_even_tokens)
    if result.calibration:
        _search(result.calibration, result.chosen_layers or [])
        _calibration(result.calibration)
    if result.estimate:
        _estimate(result.estimate)
    elif result.evaluation:
        line("")
        show_evaluation(result.evaluation)
    elif suggest_eval:
        _suggest_eval(result.output, result.model, "--context", str(result.context))
    if not result.estimate and result.method in ("fit", "widen"):  # a pooled model is not fit to serve
        _serve(result.serve)
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _sizes(result: Conversion) -> None:
    if result.estimate:
        line(f"Would write {result.output} ({result.method})")
    else:
        line(f"Wrote {result.output} ({result.method}, {format_duration(result.seconds)})")
    ends = result.before, result.after
    rows = [
        [
            "K/V heads",
            *(f"{s.kv_heads} ({s.attention})" if s.cache_bytes_per_token else "none" for s in ends),
        ],
        [f"Cache a token, {result.dtype}", *(format_bytes(each.cache_bytes_per_token) for each in ends)],
        [f"Cache at {result.context:,}", *(format_bytes(each.cache_bytes or 0) for each in ends)],
    ]
    if result.after.engine_cache_bytes:
        rows.insert(
            0, ["In the engine, 16 bits", *(format_bytes(each.engine_cache_bytes or 0) for each in ends)]
        )
    if result.after.state_bytes:
        rows.append(["Fixed state", *(format_bytes(each.state_bytes) for each in ends)])
    table(["", "Before", "After"], rows)
    before, after = (each.engine_cache_bytes or each.cache_bytes or 1 for each in ends)
    ratio = before / after
    cache = "the same" if ratio == 1 else f"{ratio:.3g}x smaller" if ratio > 1 else f"{1 / ratio:.3g}x larger"
    parameters = f"{abs(result.parameters_saved):,} {'more' if result.parameters_saved < 0 else 'fewer'}"
    loading = (
        "Load it with trust_remote_code=True" if result.trust_remote_code else "It is a stock checkpoint"
    )
    line(f"At {result.context:,} tokens the cache is {cache}, with {parameters} parameters. {loading}.")


def _search(result: Calibration, chosen: list[int]) -> None:
    if result.ranking:
        rows = [[str(r.layer), f"{r.kl:.4f}", _tick(r.layer in chosen)] for r in result.ranking]
        table(["Layer", "Estimated loss", "Converted"], rows)
    for_steps = enumerate(result.curve, start=1)
    records([{"Step of the search": str(number)} | _losses(point) for number, point in for_steps])


def _planning(plan: Planning) -> None:
    def row(each: PlannedLayer) -> dict[str, str | None]:
        cells = {"Layer": str(each.layer), "Shape": each.shape, "Its cache": f"{each.cache_share:.0%}"}
        return cells | {"Estimated loss": None if each.cost is None else f"{each.cost:.4f}"}

    records(list(map(row, plan.layers)))
    records([{"Budget": f"{each.cache_share:.1%}", "Estimated KL": f"{each.kl:.3f}"} for each in plan.curve])
    line(
        f"The search took {format_duration(plan.seconds)}. A sequence takes "
        f"{format_bytes(plan.cache_bytes)}, or {plan.cache_share:.1%} of the source's 16-bit cache. "
        "To change the plan, edit and run the output's plan.yaml."
    )


def _losses(run: SearchPoint) -> dict[str, str]:
    kls = {"KL": f"{run.kl:.4f}", "On answers": f"{run.recall_kl:.4f}"}
    return {"Cache": f"{run.cache_share:.1%}", **kls, "Recalled": f"{run.recalled:.0%}"}


def _tick(is_chosen: bool) -> str:
    return "yes" if is_chosen else ""


def _suggest_eval(model: str, baseline: str, *flags: str) -> None:
    line(f"Measure it: {shlex.join(['surgery', 'eval', model, '--baseline', baseline, *flags])}")


def _estimate(result: Estimate) -> None:
    sizes = {
        "Download": result.download_bytes,
        "Disk, at most": result.disk_bytes,
        "Memory": result.memory_bytes,
        f"Memory on {result.device}": result.device_memory_bytes,
        f"Moved to and from {result.device}": result.transfer_bytes,
    }
    rows = [[label, format_bytes(size)] for label, size in sizes.items() if size is not None]
    table(["", "Estimate"], [*rows, ["Time, after the download", format_duration(result.seconds)]])


def _serve(commands: dict[str, list[str]]) -> None:
    for engine, lines in commands.items():
        line("\n  ".join([f"Serve it in {engine}:", *lines]))


def _calibration(result: Calibration) -> None:
    line(
        f"On {result.held_out_tokens:,} held-out tokens of {result.data}: KL {result.kl:.3f} "
        f"(worst sequence {result.worst_window_kl:.3f}), perplexity {result.perplexity:,.2f} against the "
        f"source's {result.source_perplexity:,.2f}."
    )
    if result.kl_by_kind:
        line(
            f"KL by kind, within {result.context:,} tokens: "
            f"{', '.join(f'{name} {kl:.3f}' for name, kl in result.kl_by_kind.items())}."
        )
        line(
            f"Of {result.facts} facts it recalls {result.recalled}, and the source {result.source_recalled}."
        )
    else:
        line(
            f"That text reached {result.context:,} tokens. Expect longer texts and other kinds to lose more."
        )


def _uptraining(result: Uptraining, suggest_eval: bool = True) -> None:
    work = f"{result.objective}, {result.steps:,} steps of {result.batch_size} x {result.seq_len:,} tokens"
    if result.estimate:
        line(f"Would write {result.output} ({work})")
        _estimate(result.estimate)
    if training := result.training:
        line(f"Wrote {result.output} ({work}, {format_duration(result.seconds)})")
        ends = training.before, training.after
        rows = [["Perplexity", *(f"{end.perplexity:,.2f}" for end in ends)]]
        if result.teacher:
            rows[0].append(f"{training.teacher_perplexity:,.2f}")
            rows.append(["KL, nats a token", *(f"{end.kl:.4f}" for end in ends)])
        table(["", "Before", "After", "Teacher"][: len(rows[0])], rows)
        line(f"On {training.held_out_tokens:,} held-out tokens of {training.data}.")
        if training.after.kl is not None:
            line(against_limit(training.after.kl))
        if suggest_eval:
            _suggest_eval(result.output, result.teacher or result.model)
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _planned_evaluation(result: PlannedEvaluation) -> None:
    beside = f" beside {result.baseline}" if result.baseline else ""
    line(
        f"Would evaluate {result.model}{beside} at {result.context:,} tokens: {result.tokens:,} tokens to "
        f"read, and up to {result.decoding_steps:,} steps of decoding."
    )
    _estimate(result.estimate)


def _export(result: Export) -> None:
    if result.estimate:
        line(f"Would write {result.gguf or result.output} ({result.model_type})")
        _estimate(result.estimate)
        return
    line(f"Wrote {result.gguf or result.output} ({result.model_type}, {format_duration(result.seconds)})")
    if result.gaps:
        rows = [
            [g.dtype, *map("{:.1e}".format, (g.largest_logit_gap, g.kl, g.allowed_kl))] for g in result.gaps
        ]
        table(["Against the unexported model, in", "Largest logit gap", "KL", "KL allowed"], rows)
    if result.gguf:
        line("llama.cpp reads the same token ids from it, and any chat template is whole.")
    _serve(result.serve)


def _push(result: Push) -> None:
    rows = [[name, format_bytes(size)] for name, size in result.files.items()]
    table(["File", "Size"], rows + [[name, "delete"] for name in result.deleted])
    line(f"Pushed: {result.url}" if result.url else f"Would push to {result.repo_id}, {result.revision}.")


def _run(result: Run) -> None:
    if result.conversion:
        _conversion(result.conversion, suggest_eval=not (result.evaluations or result.uptrainings))
    for widening in result.widenings:
        line("")
        _conversion(widening, suggest_eval=False)
    for uptraining in result.uptrainings:
        line("")
        _uptraining(uptraining, suggest_eval=not result.evaluations)
    for evaluation in result.evaluations:
        line("")
        show_evaluation(evaluation)
    if result.push:
        _push(result.push)


def _recipes(result: RecipeList) -> None:
    width = max(len(recipe.name) for recipe in result.recipes)
    for recipe in result.recipes:
        line(f"{recipe.name:{width}}  {recipe.description}")


_RENDERERS: dict[type, Callable[[Any], None]] = {
    Inspection: _inspection,
    Conversion: _conversion,
    Uptraining: _uptraining,
    Evaluation: show_evaluation,
    PlannedEvaluation: _planned_evaluation,
    Sweep: show_sweep,
    Export: _export,
    Push: _push,
    Run: _run,
    RecipeList: _recipes,
}
