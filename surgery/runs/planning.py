"""Plan every stage of a recipe from the config alone, so that a refusal comes before any work. No torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from surgery.checkpoint.output import STAGE_PREFIX, Output, default_output
from surgery.checkpoint.source import Source
from surgery.common.digests import fingerprint
from surgery.conversion.planning import ConvertJob, checked_request, plan_conversion, source_of
from surgery.provenance.inputs import Inputs, inputs_of
from surgery.provenance.job import Job
from surgery.settings.convert import ConvertSettings
from surgery.settings.recipe import Recipe
from surgery.settings.uptrain import UptrainSettings
from surgery.training.plan import TrainingJob, find_teacher, plan_training

StageJob = ConvertJob | TrainingJob


def plan_uptraining(recipe: Recipe, overwrite: bool, resume: bool, closes: bool = False) -> TrainingJob:
    """Of a recipe's first stage."""
    model, settings = source_of(recipe), recipe.stages[0].uptrain
    assert settings is not None
    path = recipe.output or default_output(model.folder, f"{Path(model.name).name}-uptrained")
    output = Output.choose(path, model.folder, overwrite, closes, resume)
    job = Job(model, output, recipe=recipe.recorded(), resume=resume, may_discard=overwrite and not resume)
    return plan_training(job, find_teacher(model, settings), settings)


def plan_stages(recipe: Recipe, overwrite: bool, resume: bool) -> dict[int, StageJob]:
    """Those that write a model, by their index. A later stage's model is a placeholder with the right shapes.

    An output that this recipe may have finished is left for the caller to check.
    """
    first: StageJob
    if recipe.stages[0].convert:
        first = plan_conversion(recipe, overwrite, resume, closes=True)
        model = replace(first.source, architecture=first.converted)
    else:
        first = plan_uptraining(recipe, overwrite, resume, closes=True)
        model = first.source

    jobs: dict[int, StageJob] = {0: first}
    for index, stage in enumerate(recipe.stages[1:], start=1):
        if settings := stage.uptrain:
            teacher = find_teacher(model, settings) or (
                first.source if isinstance(first, ConvertJob) else None
            )
            jobs[index] = plan_training(replace(first, source=model), teacher, settings)
        elif stage.convert:
            request = checked_request(model.architecture, stage.convert)
            jobs[index] = ConvertJob(
                model, first.output, request, recipe=first.recipe, may_discard=first.may_discard
            )
            model = replace(model, architecture=request.converted)

    # Intermediate models are kept with the last stage's unfinished work, and deleted with it.
    for index in jobs:
        output = Output(first.output.unfinished / f"{STAGE_PREFIX}{index + 1}", True)
        if index == max(jobs):
            output = replace(first.output, is_held=True)
        jobs[index] = replace(jobs[index], output=output)
    return jobs


def on_model(job: StageJob, model: Source) -> StageJob:
    """The plan of a later stage, once the model that it reads is there."""
    if isinstance(job, TrainingJob):
        return replace(job, source=model)
    return replace(job, source=model, request=checked_request(model.architecture, job.settings))


def stage_inputs(job: StageJob, with_model: bool = True) -> Inputs:
    model, text = job.source, data_digest(job.source, job.settings)
    if isinstance(job, ConvertJob):
        return inputs_of(model if with_model else None, job.settings.recorded(), text=text)
    return inputs_of(model if with_model else None, job.recorded(), job.teacher, text)


def data_digest(model: Source, settings: ConvertSettings | UptrainSettings) -> str | None:
    """Of every byte of --data, if the stage reads it."""
    if not settings.data or (isinstance(settings, ConvertSettings) and not settings.calibrates):
        return None
    from surgery.text.sources import open_corpora  # imports transformers

    corpora = open_corpora(model, settings)[1]
    return fingerprint([(corpus.content_digest(), corpus.weight) for corpus in corpora])[:16]


def recording_inputs(job: StageJob) -> StageJob:
    """The weights are hashed by another thread while the stage runs."""
    others, model = stage_inputs(job, with_model=False), job.source
    model.weight_files()  # downloads them
    hashing = ThreadPoolExecutor(1)
    found = hashing.submit(inputs_of, model, {})
    hashing.shutdown(wait=False)
    return replace(job, inputs=lambda: found.result() | others)
