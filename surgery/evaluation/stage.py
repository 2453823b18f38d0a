"""The eval verb, with its report if one is asked for."""

from dataclasses import replace
from pathlib import Path

from surgery.architecture.cache_size import SERVED_IN, CacheSize
from surgery.architecture.cache_types import FP8
from surgery.checkpoint.files import Checkpoint
from surgery.checkpoint.output import Output
from surgery.evaluation.costs import plan_evaluation
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.plans.wording import other_kind
from surgery.provenance import record as provenance
from surgery.provenance.public import for_report
from surgery.reporting.entries import Entry, Report
from surgery.results.evaluation import Evaluation, Measurements, PlannedEvaluation
from surgery.settings.measuring import EvalSettings


def evaluate(
    files: Checkpoint, settings: EvalSettings, folder: str | Path | None, overwrite: bool, dry_run: bool
) -> Evaluation | PlannedEvaluation:
    subject = Subject.of(files)
    output = None if folder is None else Output.for_report(folder, files.folder, overwrite)
    evaluator = prepare_evaluator(subject, settings, for_report=output is not None)
    if dry_run:
        return plan_evaluation(subject, evaluator)
    if output is None:
        return evaluator.run(subject)

    from surgery.reporting.files import PAGE, write_report

    with output.writing() as staging:
        result = replace(evaluator.run(subject), report=str(output.path / PAGE))
        shown = for_report(result)
        write_report(staging, _report(shown, subject, evaluator), shown, "eval")
    return result


def _report(result: Evaluation, subject: Subject, evaluator: Evaluator) -> Report:
    def size(model: Subject, measured: Measurements, itemsize: float) -> CacheSize:
        """Of another family, as the figures imply it: only the whole at the context is exact."""
        if model.architecture:
            return model.architecture.cache_size(SERVED_IN)
        growth = ((measured.cache_bytes or 0) - measured.state_bytes) / evaluator.context
        return CacheSize([(growth * 2 / itemsize, None)], measured.state_bytes)

    errors, itemsize = provenance.layer_errors(subject.files), evaluator.runtime.dtype.itemsize
    cache = evaluator.settings.cache
    name = "model" + ("" if cache is None else " + FP8" if cache == FP8 else f" + {cache.name}")
    series = (subject.architecture and other_kind(subject.architecture)) or ("fit" if errors else "model")
    ours = size(subject, result.model, 2 * cache.share(subject.head_dim) if cache else itemsize)
    entries, title = (
        [Entry(name, result.model, result, series, ours, errors, head_dim=subject.head_dim)],
        result.model.name,
    )
    if evaluator.baseline and result.baseline:
        theirs = size(evaluator.baseline, result.baseline, itemsize)
        entries.insert(0, Entry("baseline", result.baseline, None, "source", theirs))
        title += f", beside {result.baseline.name}"
    return Report(title, result, entries, evaluator.context, result.verdict)
