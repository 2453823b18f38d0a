"""From a sweep's saved figures to its result and its report. No torch."""

from dataclasses import replace

from surgery.architecture.cache_size import SERVED_IN
from surgery.architecture.cache_types import FP8
from surgery.architecture.model import Architecture
from surgery.evaluation.verdict import GRAVITY, judged
from surgery.plans.request import resolve
from surgery.plans.wording import other_kind
from surgery.reporting.entries import Entry, Report
from surgery.results.evaluation import DO_NOT_SHIP, Evaluation
from surgery.results.sweep import FP8_SUFFIX, SOURCE, Point, Sweep
from surgery.runs.sweep.plan import Candidate, SweepJob
from surgery.runs.sweep.state import Finished
from surgery.settings.measuring import SweepSettings

Outcome = tuple[Candidate, Finished | str]  # a string says why it failed


def unmeasured(job: SweepJob, name: str, command: str | None, model: Architecture, fp8_cache: bool) -> Point:
    held = model.cache_size(SERVED_IN).scaled(FP8.share(1) if fp8_cache else 1).at(job.context)
    whole = job.source.architecture.cache_size(SERVED_IN).at(job.context)
    return Point(name, command, fp8_cache, held, held / whole)


def summarise(job: SweepJob, control: list[Evaluation], outcomes: list[Outcome]) -> tuple[Sweep, Report]:
    evaluation = next(outcome.evaluations[0] for _, outcome in outcomes if isinstance(outcome, Finished))
    assert evaluation.baseline is not None
    source = job.source.architecture
    entries, points = [Entry(SOURCE, evaluation.baseline, None, SOURCE, source.cache_size(SERVED_IN))], []

    def add(name: str, series: str, model: Architecture, command: str | None, finished: Finished) -> None:
        for found in finished.evaluations:
            is_fp8 = found.cache_bits == 8
            label = name + FP8_SUFFIX if is_fp8 else name
            # Its folder is gone, and the baseline is stated once.
            found = replace(judged(found, job.scoring), model=replace(found.model, name=label), baseline=None)
            size = model.cache_size(SERVED_IN)
            entries.append(Entry(label, found.model, found, series, size, finished.layer_errors, command))
            blank = unmeasured(job, label, command, model, is_fp8)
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

    add(SOURCE, SOURCE, source, None, Finished(control))
    for candidate, outcome in outcomes:
        model, command = candidate.request.converted, job.command(candidate)
        if isinstance(outcome, str):
            points.append(replace(unmeasured(job, candidate.name, command, model, False), error=outcome))
        elif outcome.planned:
            add(
                candidate.name,
                "planned",
                candidate.request.with_entries(outcome.planned).converted,
                command,
                outcome,
            )
        else:
            model = resolve(source, candidate.settings, outcome.chosen_layers).converted
            add(candidate.name, other_kind(model) or str(candidate.settings.method), model, command, outcome)

    best, verdict = choose(points, job.settings.override(**dict(job.scoring)))
    sweep = Sweep(
        job.source.name, str(job.output.path), job.context, points, evaluation.baseline, best, verdict
    )
    failures = {point.name: point.error for point in points if point.error}
    report = Report(
        f"Conversions of {evaluation.baseline.name}", judged(evaluation, job.scoring), entries, job.context
    )
    if best and best.evaluation:
        report = replace(report, verdict=best.evaluation.verdict, best=best.name, command=best.command)
    return sweep, replace(report, choice=verdict, failures=failures)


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
        return None, f"No point is within {' and '.join(limits)}. Widen that, or add --uptrain-tokens."
    _, kl, share, best = min(within, key=lambda each: each[:3] if budget.max_cache else each[2::-1])
    sentences = [
        f"Within {' and '.join(limits)}, the best is {best.name}:",
        f"worst KL {kl:.3g} at {share:.1%} of the cache.",
        f"Its verdict: {best.decision}.",
    ]
    if best.command is None:
        sentences.append("It needs no conversion.")
    if best.fp8_cache:
        sentences.append("Turn on your engine's FP8 cache, as with vLLM's --kv-cache-dtype fp8.")
    rivals = (rival for point in points if point.evaluation for rival in point.evaluation.rivals)
    smaller = (
        rival for rival in rivals if rival.of == "baseline" and rival.bits < 8 and rival.cache_share <= share
    )
    if rival := next((each for each in smaller if each.worst_kl < (kl or 0)), None):
        sentences.append(
            f"The source with a {rival.bits}-bit cache is no larger, and has KL {rival.worst_kl:.3g}."
        )
    return best, " ".join(sentences)
