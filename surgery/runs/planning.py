"""Plan every stage of a recipe from the config alone, so that a refusal comes before any work. No torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.conversion.planning import Plan, plan_conversion, plan_for_engine
from surgery.provenance.inputs import Inputs, model_inputs, other_inputs
from surgery.settings.recipe import Recipe
from surgery.training.plan import TrainingPlan, find_teacher, plan_training

StagePlan = Plan | TrainingPlan


def plan_uptraining(recipe: Recipe, overwrite: bool, resume: bool) -> TrainingPlan:
    """Of a recipe's first stage."""
    model, settings = Source.locate(recipe.model or "."), recipe.stages[0].uptrain
    assert settings is not None
    path = recipe.output or default_output(model.folder, f"{Path(model.name).name}-uptrained")
    output = Output.choose(path, model.folder, overwrite)
    return plan_training(model, find_teacher(model, settings), settings, output, recipe.recorded(), resume)


def plan_stages(recipe: Recipe, overwrite: bool, resume: bool) -> dict[int, StagePlan]:
    """Those that write a model, by their index. A later stage's model is a placeholder with the right shapes.

    With `resume`, an output that is already there is left for the caller to check.
    """
    first: StagePlan
    if recipe.stages[0].convert:
        first = plan_conversion(recipe, overwrite or resume, resume)
        model = replace(first.source, architecture=first.converted)
    else:
        first = plan_uptraining(recipe, overwrite or resume, resume)
        model = first.model

    plans: dict[int, StagePlan] = {0: first}
    for index, stage in enumerate(recipe.stages[1:], start=1):
        if settings := stage.uptrain:
            teacher = find_teacher(model, settings) or (first.source if isinstance(first, Plan) else None)
            plans[index] = plan_training(model, teacher, settings, first.output, first.recipe, resume)
        elif stage.convert:
            plans[index] = widening = Plan(
                model, plan_for_engine(model.architecture, stage.convert), first.output, first.recipe, resume
            )
            model = replace(model, architecture=widening.converted)

    # Intermediate models are kept with the last stage's unfinished work, and deleted with it.
    for index in plans:
        output = Output(first.output.unfinished / f"stage-{index + 1}", True)
        plans[index] = replace(
            plans[index],
            output=output
            if index < max(plans)
            else replace(first.output, overwrite=overwrite, is_locked=True),
        )
    return plans


def model_of(plan: StagePlan) -> Source:
    return plan.source if isinstance(plan, Plan) else plan.model


def on_model(plan: StagePlan, model: Source) -> StagePlan:
    """The plan of a later stage, once the model that it reads is there."""
    if isinstance(plan, TrainingPlan):
        return replace(plan, model=model)
    return replace(plan, source=model, shapes=plan_for_engine(model.architecture, plan.settings))


def inputs_beside_model(plan: StagePlan) -> Inputs:
    if isinstance(plan, Plan):
        return other_inputs(plan.source, plan.settings, plan.settings.recorded())
    return other_inputs(plan.model, plan.settings, plan.recorded(), plan.teacher)


def recording_inputs(plan: StagePlan) -> StagePlan:
    """The weights are hashed by another thread while the stage runs."""
    others, model = inputs_beside_model(plan), model_of(plan)
    model.weight_files()  # downloads them
    hashing = ThreadPoolExecutor(1)
    found = hashing.submit(model_inputs, model)
    hashing.shutdown(wait=False)
    return replace(plan, inputs=lambda: found.result() | others)
