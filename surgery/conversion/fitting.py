"""A conversion that reads text: search for whatever shapes were left open, and then calibrate them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from surgery.calibration.driver import NewTensors, calibrate
from surgery.calibration.state import FitProgress, FitState
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import say
from surgery.common.runtime import Runtime, memory_advice
from surgery.conversion.planning import ConvertJob
from surgery.inference.runner import BlockRunner
from surgery.planner.choice import choose_plan, describe_plan
from surgery.planner.menu import Menu
from surgery.planner.rounds import Rounds
from surgery.planner.search import Choice, search_layers
from surgery.plans.request import Request, resolve
from surgery.provenance import migrations
from surgery.provenance.inputs import inputs_of
from surgery.provenance.unfinished import KEEP_IT, UnusableWork
from surgery.results.calibration import Calibration
from surgery.results.planning import Planning
from surgery.settings.layer_specs import plan_groups, plan_text
from surgery.text.fitting import FitText


@torch.no_grad()
@memory_advice("Lower --seq-len or --context, or choose another --device. Finished work is kept.")
def fit(
    job: ConvertJob, scratch: Path, deadline: float
) -> tuple[Request, NewTensors, Calibration, Planning | None]:
    """The request has the shapes that were chosen. Activations that outgrow memory go to `scratch`."""
    request, settings = job.request, job.settings
    runtime = Runtime.choose(settings.device, settings.dtype)
    text = FitText(job.source, settings, runtime)
    state = _open_state(job, text, runtime)
    saved, seconds = state.progress, None

    def rounds() -> Rounds:
        return Rounds(job.source, text.searched(), scratch, runtime)

    with runtime.reproducible():
        if settings.has_budget:
            request = request.with_entries(_planned(job, state, rounds))
        if request.candidates and not saved.ranking:
            started = runtime.clock()
            saved.ranking, saved.curve = search_layers(rounds(), Choice.of(request))
            seconds = runtime.clock() - started
            state.write()
        if request.candidates:
            request = resolve(request.source, settings, [rank.layer for rank in saved.ranking])
            say(f"Converting layers {', '.join(map(str, request.chosen_layers))}.")
        text.generate()  # first, since the activations' budget is of the memory that is then free
        runner = BlockRunner.of(TensorReader(job.source), scratch, runtime)
        new_tensors, calibration = calibrate(runner, request.converted, settings, text, state, deadline)
    return request, new_tensors, replace(calibration, search_seconds=seconds), saved.planning


def _open_state(job: ConvertJob, text: FitText, runtime: Runtime) -> FitState:
    settings = job.settings
    deciding = settings.shape_settings() | settings.model_dump(include={"engine", "seed", "default_text"})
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
        say(f"Resuming with {len(state.progress.reports)} of {job.converted.layers} layers done.")
    return state


def _planned(job: ConvertJob, state: FitState, rounds: Callable[[], Rounds]) -> dict[int, str]:
    """A resumed run keeps the plan that it began with, whatever the planner would choose today."""
    saved, menu = state.progress, Menu(job.source.architecture, job.settings)
    if not saved.plan:
        saved.planning = choose_plan(rounds(), job.settings)
        saved.plan = saved.planning.entries
        state.write()
    elif menu.bytes(saved.plan) > menu.budget or not menu.is_served(saved.plan):
        folder = job.output.unfinished
        raise UnusableWork(
            f"The unfinished run in {folder} was planned for another budget or engine. {KEEP_IT}"
        )
    saved.planning = saved.planning or describe_plan(menu, saved.plan, {})
    for note in saved.planning.notes:
        say(note)
    say(f"The plan keeps {saved.planning.cache_share:.1%} of the cache. {plan_text(plan_groups(saved.plan))}")
    return saved.plan
