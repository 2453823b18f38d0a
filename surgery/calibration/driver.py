"""Fit a model to given shapes, from the first layer or the last saved one, and score the result."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.calibration.held_out import HeldOutScores
from surgery.calibration.layerwise import LayerwisePass
from surgery.calibration.state import FitProgress, FitState
from surgery.calibration.tuning import Tuner, tuning_cost
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.common.units import format_duration
from surgery.inference.block_loader import BlockLoader
from surgery.inference.model_heads import read_head
from surgery.inference.quality import mean
from surgery.inference.runner import BlockRunner, Visit
from surgery.results.calibration import Calibration, LayerReport, Tuning
from surgery.settings.convert import ConvertSettings
from surgery.text.batches import CalibrationText
from surgery.text.fitting import FitText

# The tensors that differ from the source's in a block, or with None, outside the blocks.
NewTensors = Callable[[int | None], dict[str, Tensor]]


def calibrate(
    runner: BlockRunner,
    converted: Architecture,
    settings: ConvertSettings,
    texts: FitText,
    state: FitState,
    deadline: float,
) -> tuple[NewTensors, Calibration]:
    """Distilling ends at `deadline`, by `time.perf_counter`."""
    text, unseen, saved = texts.calibrated, texts.unseen, state.progress
    distils, first = settings.tune and settings.changes_weights, len(saved.reports)
    runner.precise.update({report.layer: report.attention_in_fp32 for report in saved.reports})
    layerwise = LayerwisePass(runner, converted, text, settings)
    state.restore(streams := [layerwise.source, layerwise.converted])

    def repeat(visit: Visit) -> None:
        layerwise.repeat_layer(visit, state.tensors(visit.layer))

    def convert(visit: Visit) -> None:
        tensors, report = layerwise.convert_layer(visit)
        state.add_layer(tensors, report, streams)
        left = converted.layers * (1 + tuning_cost(text.seq_len) if distils else 1) - visit.layer - 1
        say(_describe(report, left * (time.perf_counter() - started) / (visit.layer + 1 - first)))

    if repeated := range(saved.streams_after, first):
        runner.run(layerwise.source, repeat, "Running the saved layers", repeated)
    started, description = time.perf_counter(), f"Fitting on {text.tokens:,} tokens of {text.name}"
    runner.run(layerwise.source, convert, description, range(first, converted.layers))

    def new_tensors(layer: int | None) -> dict[str, Tensor]:
        return {} if layer is None else state.tensors(layer)

    norm, indices = runner.loader.final_norm(runner.reader.read), text.indices("held_out")
    head = read_head(runner.reader).to(runner.runtime.device, torch.float32)
    theirs, ours = ([norm(stream[index]) for index in indices] for stream in streams)
    score = partial(HeldOutScores.of, [text.batches[index] for index in indices], theirs=theirs, head=head)
    scores, tuning = score(ours), None
    if distils and time.perf_counter() >= deadline:
        say("--max-time has passed, so the fit is not distilled.")
    elif distils:
        layerwise.converted.clear()  # its room goes to the optimiser's state
        source = layerwise.source
        if unseen:
            source.clear()
            source = runner.embed(source.name, unseen.batches)
            runner.forward(source, description="Running the source on text to distil on")
        # The few answers of recall can have a far higher KL than the rest, which would overstate the damage.
        kl = statistics.median(scores.kl_by_kind.values() or [scores.weighted_kl])
        loader = BlockLoader(converted, runner.runtime, settings.cache)
        tuner = Tuner(replace(runner, loader=loader), state.tensors, norm, head, kl)
        scores, tuning = _best_share(tuner, tuner.tune(unseen or text, source, deadline), scores, score)

    found = calibration_of(text, scores, runner.runtime, saved, texts.omitted.warnings())
    tensors = tuner.tensors if tuning and tuning.kept else new_tensors
    return tensors, replace(found, resumed_from_layer=first, tuning=tuning)


def calibration_of(
    text: CalibrationText, scores: HeldOutScores, runtime: Runtime, saved: FitProgress, warnings: list[str]
) -> Calibration:
    return Calibration(
        data=text.name,
        data_sha256=text.digest,
        tokens=text.tokens,
        held_out_tokens=sum(map(len, text.sequences("held_out"))),
        seq_len=text.seq_len,
        device=str(runtime.device),
        dtype=runtime.dtype_name,
        resumed_from_layer=0,
        **scores.figures(),
        context=text.span,
        curve=saved.curve,
        runtimes=saved.runtimes,
        layers=saved.reports,
        tuning=None,
        ranking=saved.ranking or None,
        warnings=warnings,
    )


def _describe(report: LayerReport, seconds_left: float) -> str:
    dropped = "".join(f", dropped the {step.name} step" for step in report.steps if not step.kept)
    errors = f"held-out error {report.error:.3f}, worst sequence {report.worst_window_error:.3f}"
    time_left = f"; {format_duration(seconds_left)} left" if seconds_left else ""
    return f"Layer {report.layer}: {errors}{dropped}{time_left}"


def _best_share(
    tuner: Tuner, steps: int, before: HeldOutScores, score: Callable[[list[Tensor]], HeldOutScores]
) -> tuple[HeldOutScores, Tuning]:
    """Leaves the tuner with the share of its changes that scores best. It is kept if it beats the fit."""
    tried = {}
    for shares in tuner.shares:
        tuner.keep(shares)
        tried[shares] = score(tuner.final_states(before.batches))
    best, after = min(tried.items(), key=lambda each: (not each[1].improves_on(before), each[1].weighted_kl))
    tuner.keep(best)
    tuning = Tuning(steps, mean(before.ours.kl), mean(after.ours.kl), kept=after.improves_on(before))
    changes = [f"Distilling took held-out KL from {tuning.kl_before:.3f} to {tuning.kl_after:.3f}"]
    changes += [f"{name} {kl:.3f} to {after.kl_by_kind[name]:.3f}" for name, kl in before.kl_by_kind.items()]
    say("; ".join(changes) + ("." if tuning.kept else ", so it is dropped."))
    return after if tuning.kept else before, tuning
