"""The eval verb, with its report if one is asked for."""

from dataclasses import replace
from pathlib import Path

from surgery.checkpoint.output import Output
from surgery.checkpoint.source import Source
from surgery.evaluation.preparation import prepare_evaluator
from surgery.provenance import record as provenance
from surgery.reporting.entries import DEFAULT_CONTEXT, Entry, Report, series_of
from surgery.results.evaluation import Evaluation
from surgery.settings.measuring import EvalSettings


def evaluate(
    source: Source, settings: EvalSettings, folder: str | Path | None, overwrite: bool
) -> Evaluation:
    if folder is None:
        return prepare_evaluator(source, settings).run(source)
    from surgery.reporting.files import PAGE, write_report

    output = Output.for_report(folder, source.folder, overwrite)
    evaluator = prepare_evaluator(source, settings, for_report=True)
    with output.writing() as staging:
        result = replace(evaluator.run(source), report=str(output.path / PAGE))
        write_report(staging, _report(result, source, evaluator.baseline), result, "eval")
    return result


def _report(result: Evaluation, source: Source, baseline: Source | None) -> Report:
    model, errors = source.architecture, provenance.layer_errors(source)
    name, series = "model + FP8" if result.fp8_cache else "model", series_of(model, "fit" if errors else None)
    entries, title = [Entry(name, series, model, result.model, result, errors)], source.name
    if baseline and result.baseline:
        entries.insert(0, Entry("baseline", "source", baseline.architecture, result.baseline, None))
        title += f", beside {baseline.name}"
    longest = max([DEFAULT_CONTEXT, *(load.context for load in result.model.loads or [])])
    return Report(title, result, entries, min(longest, model.positions))
