"""Run a recipe's stages in order, after checking all of them. torch is imported only after planning."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from surgery.checkpoint.source import Source
from surgery.common.progress import say
from surgery.conversion.planning import ConvertJob
from surgery.conversion.warnings import RUINED, TRY_FIT
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.results.recipes import Run
from surgery.runs.planning import StageJob, on_model, plan_stages, recording_inputs, stage_inputs
from surgery.runs.reuse import drop_work, output_is_finished, refuse_other_work, stage_is_finished
from surgery.settings.measuring import EvalSettings
from surgery.settings.recipe import Recipe
from surgery.training.plan import TrainingJob, launched_processes

if TYPE_CHECKING:
    from surgery.evaluation.evaluator import Evaluator


def run_recipe(recipe: Recipe, overwrite: bool, resume: bool, dry_run: bool) -> Run:
    if launched_processes() > 1:
        raise SurgeryError("A recipe runs in one process. Convert first, then launch `surgery uptrain`.")
    jobs = plan_stages(recipe, overwrite, resume)
    output = jobs[max(jobs)].output
    with nullcontext() if dry_run else output.holding():
        refuse_other_work(jobs)
        run = _as_one_output(_check_and_run(recipe, jobs, dry_run), str(output.path))
        if (destination := recipe.stages[-1].push) is None or dry_run:
            return run
        if any(each.misses_limits for each in run.evaluations[-len(recipe.closing_evals) :]):
            say(f"Warning: {output.path} misses its limits, so it was not pushed.")
            return run

        from surgery.hub.push import push_folder

        try:
            return replace(run, push=push_folder(output.path, destination, dry_run=False))
        except SurgeryError as error:
            raise SurgeryError(
                f"{output.path} is finished, and only needs `surgery push`. {error}"
            ) from error


def _check_and_run(recipe: Recipe, jobs: dict[int, StageJob], dry_run: bool) -> Run:
    started, first = time.perf_counter(), jobs[0]
    if destination := recipe.stages[-1].push:
        from surgery.hub.push import check_repo

        check_repo(destination)
    # Every output has the source's tokenizer and positions, so a bad later stage can be refused now.
    evaluators = {
        index: _evaluator(first, stage.eval) for index, stage in enumerate(recipe.stages) if stage.eval
    }
    estimates = []
    for job in (job for job in jobs.values() if isinstance(job, TrainingJob)):
        from surgery.training.stage import estimate_uptraining

        estimates.append(estimate_uptraining(job, started))
    if dry_run:
        from surgery.conversion.stage import estimate_conversion

        return Run(estimate_conversion(first) if isinstance(first, ConvertJob) else None, estimates, [])
    return _run_stages(jobs, evaluators)


def _evaluator(first: StageJob, settings: EvalSettings) -> "Evaluator":
    from surgery.evaluation.preparation import prepare_evaluator
    from surgery.evaluation.subject import Subject

    shapes = first.converted if isinstance(first, ConvertJob) else first.source.architecture
    subject = Subject(replace(first.source, architecture=shapes))
    if settings.baseline:
        return prepare_evaluator(subject, settings)
    teacher = first.teacher if isinstance(first, TrainingJob) else None
    origin = teacher or provenance.origin(first.source, "--baseline") or first.source
    return prepare_evaluator(subject, settings, baseline=Subject.of(origin))


def _run_stages(jobs: dict[int, StageJob], evaluators: dict[int, "Evaluator"]) -> Run:
    from surgery.conversion.stage import convert_checkpoint

    run, model, indices = Run(None, [], []), jobs[0].source, sorted({*jobs, *evaluators})
    last = jobs[max(jobs)].output
    wanted = (stage_inputs(job, with_model=index == 0) for index, job in jobs.items())
    if output_is_finished(last, wanted):
        say(f"Stages 1 to {max(jobs) + 1} had finished.")
        model, indices = Source.locate(last.path), [each for each in indices if each > max(jobs)]
    for index in indices:
        if index in evaluators:
            from surgery.evaluation.subject import Subject

            run.evaluations.append(evaluators[index].run(Subject(model)))
            continue
        job = on_model(jobs[index], model) if index else jobs[0]
        later = [each.output for at, each in jobs.items() if at > index]
        if later and stage_is_finished(job, partial(stage_inputs, job)):
            say(f"Stage {index + 1} had finished.")
        else:
            if later:
                job = replace(job, output=replace(job.output, before_commit=partial(drop_work, later)))
            if isinstance(job := recording_inputs(job), TrainingJob):
                from surgery.training.stage import uptrain_checkpoint

                run.uptrainings.append(uptrain_checkpoint(job, time.perf_counter()))
            elif index:
                run.widenings.append(convert_checkpoint(job))
            else:
                run = replace(run, conversion=convert_checkpoint(job))
        model = Source.locate(job.output.path)
    return run


def _as_one_output(run: Run, output: str) -> Run:
    """Name the final output throughout, and drop the advice to train if the recipe did."""
    conversion = run.conversion
    if conversion and run.uptrainings:
        warnings = [warning for warning in conversion.warnings if warning not in (RUINED, TRY_FIT)]
        conversion = replace(conversion, warnings=warnings)
    uptrainings = [replace(each, output=output) for each in run.uptrainings]
    widenings = [replace(each, output=output) for each in run.widenings]
    return Run(conversion and replace(conversion, output=output), uptrainings, run.evaluations, widenings)
