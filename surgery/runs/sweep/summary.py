"""From a sweep's saved figures to its result and its report. No torch."""

from dataclasses import replace

from surgery.architecture.cache_size import SERVED_IN
from surgery.architecture.model import Architecture
from surgery.evaluation.verdict import GRAVITY, judged
from surgery.reporting.entries import Entry, Report, series_of
from surgery.results.evaluation import DO_NOT_SHIP, Evaluation
from surgery.results.sweep import FP8_SUFFIX, SOURCE, Point, Sweep
from surgery.runs.sweep.plan import Candidate, SweepPlan
from surgery.runs.sweep.state import Finished
from surgery.settings.measuring import SweepSettings
from surgery.transforms.registry import PLANNED

Outcome = tuple[Candidate, Finished | str]  # a string says why it failed


def unmeasured(
    plan: SweepPlan, name: str, command: str | None, model: Architecture, fp8_cache: bool
) -> Point:
    held = model.cache_size(SERVED_IN).rounded(8 if fp8_cache else None).at(plan.context)
    whole = plan.source.architecture.cache_size(SERVED_IN).at(plan.context)
    return Point(name, command, fp8_cache, held, held / whole)


def summarise(plan: SweepPlan, control: list[Evaluation], outcomes: list[Outcome]) -> tuple[Sweep, Report]:
    evaluation = next(outcome.evaluations[0] for _, outcome in outcomes if isinstance(outcome, Finished))
    assert evaluation.baseline is not None
    source = plan.source.architecture
    entries, points = [Entry(SOURCE, SOURCE, source.cache_size(SERVED_IN), evaluation.baseline, None)], []

    def add(name: str, series: str, model: Architecture, command: str | None, finished: Finished) -> None:
        for found in finished.evaluations:
            label = name + FP8_SUFFIX * found.fp8_cache
            # Its folder is gone, and the baseline is stated once.
            found = replace(
                judged(found, plan.scoring), model=replace(found.model, name=label), baseline=None
            )
            entries.append(
                Entry(
                    label,
                    series,
                    model.cache_size(SERVED_IN),
                    found.model,
                    found,
                    finished.layer_errors,
                    command,
                )
            )
            blank = unmeasured(plan, label, command, model, found.fp8_cache)
            points.append(
                replace(
                    blank,
                    kl=found.kl,
                    worst_kl=found.worst_kl,
                    decision=found.verdict.decision if found.verdict else None,
                    evaluation=found,
                    layer_errors=finished.layer_errors,
                    seconds=finished.seconds,
                )
            )

    add(SOURCE, SOURCE, source, None, Finished(control, [], [], None))
    for candidate, outcome in outcomes:
        model, command = candidate.shapes.converted, plan.command(candidate)
        if isinstance(outcome, str):
            points.append(replace(unmeasured(plan, candidate.name, command, model, False), error=outcome))
            continue
        if outcome.planned:
            add(
                candidate.name,
                "planned",
                source.with_shapes(PLANNED.shapes(source, outcome.planned)),
                command,
                outcome,
            )
            continue
        model = candidate.shapes.ranked(outcome.chosen_layers).converted
        add(candidate.name, series_of(model, candidate.settings.method), model, command, outcome)

    best, verdict = choose(points, plan.settings.override(**dict(plan.scoring)))
    sweep = Sweep(
        plan.source.name,
        str(plan.output.path),
        plan.context,
        evaluation.baseline,
        points,
        best,
        verdict,
        None,
        0,
    )
    failures = {point.name: point.error for point in points if point.error}
    name, command_line = (best.name, best.command) if best else (None, None)
    return sweep, Report(
        f"Conversions of {plan.source.name}",
        judged(evaluation, plan.scoring),
        entries,
        plan.context,
        best.evaluation.verdict if best and best.evaluation else None,
        verdict,
        name,
        command_line,
        failures,
    )


def choose(points: list[Point], budget: SweepSettings) -> tuple[Point | None, str | None]:
    """The best verdict within a limit on cache, or else the least cache whose verdict is not a failure."""
    limits = [f"a KL of {budget.max_kl:g}"] if budget.max_kl is not None else []
    limits += [f"{budget.min_recall:.0%} of the recall"] if budget.min_recall is not None else []
    limits += [f"{budget.max_cache:.1%} of the cache"] if budget.max_cache else []
    if not limits:
        return None, None
    within = [
        (GRAVITY[::-1].index(point.decision), point.worst_kl, point.cache_share, point)
        for point in points
        if point.decision and point.cache_share <= (budget.max_cache or 1) and point.cache_share < 1
        if not (budget.given and point.decision == DO_NOT_SHIP)
    ]
    if not within:
        return (
            None,
            f"No point is within {' and '.join(limits)}. Widen that, or uptrain with --uptrain-tokens.",
        )
    _, kl, share, best = min(within, key=lambda each: each[:3] if budget.max_cache else each[2::-1])
    advice = " Turn on your engine's FP8 cache, as with vLLM's --kv-cache-dtype fp8." * best.fp8_cache
    rivals = (rival for point in points if point.evaluation for rival in point.evaluation.rivals)
    if better := [
        r
        for r in rivals
        if r.of == "baseline" and r.cache_share <= share and r.worst_kl < (kl or 0) and r.bits < 8
    ]:
        rival = better[0]
        advice += f" The source with a {rival.bits}-bit cache is no larger, and has KL {rival.worst_kl:.3g}."
    return best, (
        f"Within {' and '.join(limits)}, the best is {best.name}: worst KL {kl:.3g} at {share:.1%} of the "
        f"cache. Its verdict: {best.decision}.{' It needs no conversion.' * (best.command is None)}{advice}"
    )
