"""A conversion that reads text: search for whatever shapes were left open, and then calibrate them."""

from dataclasses import replace
from pathlib import Path

import torch

from surgery.architecture.model import Architecture
from surgery.calibration.driver import NewTensors, calibrate, calibration_of
from surgery.calibration.held_out import HeldOutScores
from surgery.calibration.state import FitProgress, FitState
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import say
from surgery.common.runtime import Runtime, memory_advice
from surgery.conversion.planning import ConvertJob
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.inference.runner import BlockRunner
from surgery.methods.fitted_summary import stored_summary
from surgery.methods.layer import Layer, Replacement
from surgery.modeling.window_shape import WindowShape
from surgery.planner import goals, outcome
from surgery.planner.allocation import Choice
from surgery.planner.menu import Menu
from surgery.planner.search import Search
from surgery.plans.request import Request, resolve
from surgery.provenance import migrations
from surgery.provenance.inputs import inputs_of
from surgery.provenance.unfinished import FIT_STATE, KEEP_IT, UnusableWork
from surgery.results.calibration import Calibration
from surgery.results.planning import Planning
from surgery.text.fitting import FitText


@torch.no_grad()
@memory_advice("Lower --seq-len or --context, or choose another --device. Finished work is kept.")
def fit(
    job: ConvertJob, scratch: Path, deadline: float
) -> tuple[Request, NewTensors, Calibration, Planning | None]:
    """The request has the shapes that were chosen. Activations that outgrow memory go to `scratch`."""
    request, settings = job.request, job.settings
    runtime = Runtime.choose(settings.device, settings.dtype)
    if settings.has_budget and (plan := migrations.saved_plan(job.output.unfinished / FIT_STATE)):
        settings = settings.override(layers=plan)
    text = FitText(job.source, settings, runtime)
    state = _open_state(job, text, runtime)
    saved, seconds = state.progress, None

    def runner() -> BlockRunner:
        return BlockRunner.of(TensorReader(job.source), scratch, runtime)

    with runtime.reproducible():
        if settings.only_summarises or settings.has_budget or (request.candidates and not saved.ranking):
            started, searched = runtime.clock(), text.whole if settings.only_summarises else text.searched
            state.write()
            search = Search(job.source, runner(), Menu.of(request), searched)
            scores = _searched(search, job, saved, deadline)
            seconds = runtime.clock() - started
            saved.planning = saved.planning and replace(saved.planning, seconds=seconds)
            if not settings.only_summarises:
                del search
                state.write()
        if job.settings.has_budget:
            request = request.with_entries(_planned(job, saved))
        elif request.candidates:
            request = resolve(request.source, settings, [rank.layer for rank in saved.ranking])
            say(f"Converting layers {', '.join(map(str, request.chosen_layers))}.")
        if settings.only_summarises:
            new_tensors = _summaries(search, request.converted, TensorReader(job.source))
            calibration = calibration_of(searched, scores, runtime, saved, text.omitted.warnings())
        else:
            text.generate()  # first, since the activations' budget is of the memory that is then free
            new_tensors, calibration = calibrate(runner(), request.converted, settings, text, state, deadline)
    return request, new_tensors, replace(calibration, search_seconds=seconds), saved.planning


def _searched(search: Search, job: ConvertJob, saved: FitProgress, deadline: float) -> HeldOutScores:
    """It leaves what it found in `saved`."""
    settings, request = job.settings, job.request
    if settings.has_budget:
        choice = search.run(goals.within_kl if settings.max_kl else goals.within_budget, deadline)
    elif request.candidates:
        choice = search.run(goals.layers_numbering(len(request.chosen_layers)), deadline)
    else:
        shapes = request.converted.layers_of(WindowShape).items()
        choice = Choice(
            frozenset((n, head) for n, shape in shapes for head in shape.groups[0].heads), search.menu.window
        )
    if settings.max_kl and (kl := search.estimated_kl(choice, search.costs)) > settings.max_kl:
        raise SurgeryError(
            f"No plan for {job.source.name} stays within a KL of {settings.max_kl:g}. The least is about "
            f"{kl:.2g}. Raise --max-kl; the measurements are kept."
        )
    scores, saved.curve = outcome.held_out(search, choice, settings.cache), outcome.search_points(search)
    if settings.has_budget:
        saved.planning = outcome.planning(search, choice, scores)
        saved.plan = saved.planning.entries
    elif request.candidates:
        saved.ranking = outcome.ranking(search, choice)
    return scores


def _summaries(search: Search, converted: Architecture, reader: TensorReader) -> NewTensors:
    """Attention's own tensors keep their values, though the converted model may lay them out otherwise."""
    model = reader.architecture

    def new_tensors(index: int | None) -> dict[str, torch.Tensor]:
        if index is None or not model.shapes[index].convertible:
            return {}
        layer, shape = (
            Layer(model, index, reader.read_all(model.attention_tensors(index)), torch.Generator()),
            converted.shapes[index],
        )
        beside = (
            stored_summary(search.scorer.summary(index, shape.window), shape, model)
            if isinstance(shape, WindowShape)
            else {}
        )
        return layer.to_store(Replacement(layer.weights, beside=beside), converted)

    return new_tensors


def _open_state(job: ConvertJob, text: FitText, runtime: Runtime) -> FitState:
    settings = job.settings
    deciding = settings.shape_settings() | settings.model_dump(include={"engine", "seed", "default_text"})
    deciding |= settings.model_dump(include={"tensor_parallel"}, exclude_none=True)
    deciding |= {"tokens": text.spec.tokens, "seq_len": text.spec.length, "context": text.spec.context}
    if not settings.has_budget:
        deciding["groups"] = job.converted.largest_shape.cached_heads
    data = text.data_digest  # first, so that a bad text is refused before the weights are downloaded
    inputs = inputs_of(job.source, deciding, text=data)
    for warning in text.omitted.warnings():
        say(f"Warning: {warning}")
    state = FitState(
        job.output.unfinished,
        inputs,
        text,
        FitProgress(settings.tokens, settings.max_time, runtimes=[runtime.label]),
    )
    if state.file.path.is_file():
        state.resume(
            lambda saved: migrations.fit_state(
                saved, job.source, inputs, lambda: text.calibrated.digest[:16]
            ),
            job.resume,
        )
        done = len(state.progress.reports)
        say(f"Resuming with {done} of {job.converted.layers} layers done." if done else "Resuming.")
    return state


def _planned(job: ConvertJob, saved: FitProgress) -> dict[int, str]:
    """A resumed run keeps the plan that it began with, whatever the search would choose today."""
    menu = replace(Menu.of(job.request), engine=ENGINES[job.settings.engine])
    if not saved.planning:
        saved.planning = outcome.describe_plan(menu, saved.plan, {})
    converted = job.request.with_entries(saved.plan).converted
    if (
        menu.bytes(dict(enumerate(converted.shapes))) > menu.budget
        or not menu.engine.route(converted).model_type
    ):
        folder = job.output.unfinished
        raise UnusableWork(
            f"The unfinished run in {folder} was planned for another budget or engine. {KEEP_IT}"
        )
    say(f"The plan keeps {saved.planning.cache_share:.1%} of the cache.")
    return saved.plan
