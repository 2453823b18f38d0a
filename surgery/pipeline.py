"""Run a recipe's stages in order, after checking all of them. torch is imported only after planning."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import RECORD, Source
from surgery.checkpoint.unfinished import require_same
from surgery.common.progress import say
from surgery.conversion.planning import Plan, plan_conversion, plan_for_engine
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.results.recipes import Run
from surgery.settings.convert import ConvertSettings
from surgery.settings.recipe import Recipe
from surgery.settings.uptrain import UptrainSettings
from surgery.training.plan import TrainingPlan, find_teacher, launched_processes, plan_training

if TYPE_CHECKING:
    from surgery.evaluation.evaluator import Evaluator


def plan_uptraining(recipe: Recipe, overwrite: bool, resume: bool) -> TrainingPlan:
    """Of a recipe's first stage."""
    model, settings = Source.locate(recipe.model or "."), recipe.stages[0].uptrain
    assert settings is not None
    path = recipe.output or default_output(model.folder, f"{Path(model.name).name}-uptrained")
    output = Output.choose(path, model.folder, overwrite)
    return plan_training(model, find_teacher(model, settings), settings, output, recipe.recorded(), resume)


def run_recipe(recipe: Recipe, overwrite: bool, resume: bool, dry_run: bool) -> Run:
    started = time.perf_counter()
    if launched_processes() > 1:
        raise SurgeryError("A recipe runs in one process. Convert first, then launch `surgery uptrain`.")
    plans = _plan_stages(recipe, overwrite, resume)
    first = plans[0]
    source = first.source if isinstance(first, Plan) else first.model
    origin = source if isinstance(first, Plan) else first.teacher or source
    if destination := recipe.stages[-1].push:
        from surgery.hub.push import check_repo, push_folder

        check_repo(destination)

    from surgery.conversion.stage import estimate_conversion
    from surgery.evaluation.preparation import prepare_evaluator
    from surgery.evaluation.subject import Subject
    from surgery.training.stage import estimate_uptraining

    # Every output has the source's tokenizer and positions, so a bad later stage can be refused now.
    evaluators = {
        index: prepare_evaluator(
            Subject(source), stage.eval.override(baseline=stage.eval.baseline or origin.name)
        )
        for index, stage in enumerate(recipe.stages)
        if stage.eval
    }
    estimates = [
        estimate_uptraining(plan, started) for plan in plans.values() if isinstance(plan, TrainingPlan)
    ]
    if dry_run:
        run = Run(estimate_conversion(first) if isinstance(first, Plan) else None, estimates, [])
    else:
        run = _run_stages(source, plans, evaluators, resume)
    output = plans[max(plans)].output.path
    run = _as_one_output(run, str(output))
    if not destination or dry_run:
        return run
    if run.evaluations and run.evaluations[-1].misses_limits:
        say(f"Warning: {output} misses its limits, so it was not pushed.")
        return run
    try:
        return replace(run, push=push_folder(output, destination, dry_run=False))
    except SurgeryError as error:
        raise SurgeryError(f"{output} is finished, and only needs `surgery push`. {error}") from error


def _run_stages(
    model: Source, plans: dict[int, Plan | TrainingPlan], evaluators: dict[int, "Evaluator"], resume: bool
) -> Run:
    from surgery.conversion.stage import convert_checkpoint
    from surgery.evaluation.subject import Subject
    from surgery.training.stage import uptrain_checkpoint

    conversion, uptrainings, evaluations, widenings = None, [], [], []
    for index in sorted({*plans, *evaluators}):
        if index in evaluators:
            evaluations.append(evaluators[index].run(Subject(model)))
            continue
        plan = plans[index]
        if resume and index < max(plans) and _finished(plan):
            say(f"Stage {index + 1} had finished.")
        elif isinstance(plan, Plan) and index:
            widenings.append(convert_checkpoint(_widening(model, plan.settings, plan)))
        elif isinstance(plan, Plan):
            conversion = convert_checkpoint(plan)
        else:
            uptrainings.append(uptrain_checkpoint(replace(plan, model=model), time.perf_counter()))
        model = Source.locate(plan.output.path)
    return Run(conversion, uptrainings, evaluations, widenings)


def _widening(model: Source, settings: ConvertSettings, like: Plan | TrainingPlan) -> Plan:
    return Plan(model, plan_for_engine(model.architecture, settings), like.output, like.recipe, like.resume)


def _as_one_output(run: Run, output: str) -> Run:
    """Name the final output throughout, and drop the advice to train if the recipe did."""
    from surgery.conversion.stage import RUINED, TRY_FIT

    conversion = run.conversion
    if conversion and run.uptrainings:
        warnings = [warning for warning in conversion.warnings if warning not in (RUINED, TRY_FIT)]
        conversion = replace(conversion, warnings=warnings)
    uptrainings = [replace(each, output=output) for each in run.uptrainings]
    widenings = [replace(each, output=output) for each in run.widenings]
    return Run(conversion and replace(conversion, output=output), uptrainings, run.evaluations, widenings)


def _plan_stages(recipe: Recipe, overwrite: bool, resume: bool) -> dict[int, Plan | TrainingPlan]:
    """By their index in the recipe. A later stage's `model` is a placeholder with the right shapes."""
    first: Plan | TrainingPlan
    if recipe.stages[0].convert:
        first = plan_conversion(recipe, overwrite, resume)
        model = replace(first.source, architecture=first.converted)
    else:
        first = plan_uptraining(recipe, overwrite, resume)
        model = first.model

    def teacher(settings: UptrainSettings) -> Source | None:
        return find_teacher(model, settings) or (first.source if isinstance(first, Plan) else None)

    plans: dict[int, Plan | TrainingPlan] = {0: first}
    for index, stage in enumerate(recipe.stages[1:], start=1):
        if settings := stage.uptrain:
            plans[index] = plan_training(
                model, teacher(settings), settings, first.output, first.recipe, resume
            )
        elif stage.convert:
            plans[index] = widening = _widening(model, stage.convert, first)
            model = replace(model, architecture=widening.converted)
    # Intermediate models are kept with the last stage's unfinished work, and deleted with it.
    for index in list(plans)[:-1]:
        plans[index] = replace(
            plans[index], output=Output(first.output.unfinished / f"stage-{index + 1}", True)
        )
    return plans


def _finished(plan: Plan | TrainingPlan) -> bool:
    if not (plan.output.path / RECORD).is_file():
        return False
    stage = provenance.earlier_stages(Source.locate(plan.output.path))[-1]
    saved = stage["settings"]
    wanted = plan.recorded() if isinstance(plan, TrainingPlan) else plan.settings.recorded()
    if isinstance(plan, Plan) and not plan.settings.widens:
        saved, wanted = saved | stage["source"], wanted | provenance.describe_source(plan.source)
    require_same(saved, wanted, plan.output.path.parent)
    return True
