"""From a sweep's saved figures to its result and its report. No torch."""

from dataclasses import replace

from surgery.architecture.model import Architecture
from surgery.reporting.entries import Entry, Report, series_of, served_bytes
from surgery.results.evaluation import Evaluation
from surgery.results.sweep import FP8_SUFFIX, SOURCE, Point, Sweep
from surgery.settings.measuring import SweepSettings
from surgery.sweeping.plan import Candidate, SweepPlan
from surgery.sweeping.state import Finished

Outcome = tuple[Candidate, Finished | str]  # a string says why it failed


def unmeasured(
    plan: SweepPlan, name: str, command: str | None, model: Architecture, fp8_cache: bool
) -> Point:
    held = served_bytes(model, plan.context, fp8_cache)
    return Point(name, command, fp8_cache, held, held / served_bytes(plan.source.architecture, plan.context))


def summarise(plan: SweepPlan, control: list[Evaluation], outcomes: list[Outcome]) -> tuple[Sweep, Report]:
    evaluation = next(outcome.evaluations[0] for _, outcome in outcomes if isinstance(outcome, Finished))
    assert evaluation.baseline is not None
    source = plan.source.architecture
    entries, points = [Entry(SOURCE, SOURCE, source, evaluation.baseline, None)], []

    def add(name: str, series: str, model: Architecture, command: str | None, finished: Finished) -> None:
        for found in finished.evaluations:
            label = name + FP8_SUFFIX * found.fp8_cache
            # Its folder is gone, and the baseline is stated once.
            found = replace(found, model=replace(found.model, name=label), baseline=None)
            entries.append(Entry(label, series, model, found.model, found, finished.layer_errors, command))
            blank = unmeasured(plan, label, command, model, found.fp8_cache)
            points.append(
                replace(
                    blank,
                    kl=found.kl,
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
        model = candidate.shapes.ranked(outcome.chosen_layers).converted
        add(candidate.name, series_of(model, candidate.settings.method), model, command, outcome)

    best, verdict = choose(points, plan.settings)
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
        evaluation,
        entries,
        plan.context,
        verdict,
        name,
        command_line,
        failures,
    )


def choose(points: list[Point], budget: SweepSettings) -> tuple[Point | None, str | None]:
    """The least KL within a limit on cache, and otherwise the least cache within a limit on KL."""
    limits = [f"a KL of {budget.max_kl:g}"] if budget.max_kl is not None else []
    limits += [f"{budget.max_cache:.1%} of the cache"] if budget.max_cache else []
    if not limits:
        return None, None
    scored = [(point.kl, point.cache_share, point) for point in points if point.kl is not None]
    within = [
        (kl, share, point)
        for kl, share, point in scored
        if (budget.max_kl is None or kl <= budget.max_kl) and share <= (budget.max_cache or 1) and share < 1
    ]
    if not within:
        return (
            None,
            f"No point is within {' and '.join(limits)}. Widen that, or uptrain with --uptrain-tokens.",
        )
    kl, share, best = min(within, key=lambda each: each[:2] if budget.max_cache else each[1::-1])
    advice = " Turn on your engine's FP8 cache, as with vLLM's --kv-cache-dtype fp8." * best.fp8_cache
    return best, (
        f"Within {' and '.join(limits)}, the best is {best.name}: KL {kl:.3g} at {share:.1%} of the cache."
        f"{' It needs no conversion.' * (best.command is None)}{advice}"
    )
