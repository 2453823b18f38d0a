"""Run the calibration pass from the first layer or the last saved one, and score the result."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import psutil
import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.calibration.activations import Activations
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.layer import Layer, Replacement
from surgery.calibration.layerwise import CONVERTED, SOURCE, LayerwisePass
from surgery.calibration.ranking import StandIn, rank_layers
from surgery.calibration.state import FIT_STATE, FitState
from surgery.calibration.text import choose_text
from surgery.calibration.tuning import FittedModel, GainTuner, tuning_cost
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import text_format
from surgery.common.progress import say, track
from surgery.common.runtime import Runtime, memory_advice
from surgery.common.units import format_duration
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, Quality, score
from surgery.results.calibration import Calibration, LayerRank, LayerReport, Tuning
from surgery.settings.convert import ConvertSettings

# The tensors that differ from the source's in a block, or with None, outside the blocks.
NewTensors = Callable[[int | None], dict[str, Tensor]]

ACTIVATION_SHARE_OF_RAM = 1 / 3


class LayerPlan(Protocol):
    """All that calibration knows about a conversion."""

    @property
    def settings(self) -> ConvertSettings: ...
    @property
    def converted(self) -> Architecture: ...
    @property
    def stand_in(self) -> StandIn | None:
        """Set while the layers have yet to be chosen by measurement."""

    @property
    def chosen_layers(self) -> list[int] | None: ...
    def ranked(self, ranking: list[int]) -> "LayerPlan": ...
    def replace(self, layer: Layer) -> Replacement: ...


def activation_budget() -> int:
    return int(ACTIVATION_SHARE_OF_RAM * psutil.virtual_memory().available)


@torch.no_grad()
@memory_advice("Lower --seq-len or choose another --device. Finished layers are kept for --resume.")
def calibrate(
    source: Source, plan: LayerPlan, saves: Path, resume: bool, scratch: Path, text: CalibrationText | None
) -> tuple[NewTensors, Calibration]:
    """Finished layers go to `saves`, and activations that outgrow memory to `scratch`."""
    settings, layers = plan.settings, plan.converted.layers
    runtime = Runtime.choose(settings.device, settings.dtype)
    text = text or choose_text(source, settings, runtime, text_format(saves / FIT_STATE, resume))
    reader = TensorReader(source)
    state = _open_state(source, plan, text, saves, resume)
    activations = Activations(scratch, activation_budget(), runtime.device)
    if plan.stand_in and state.ranking is None:
        ranks = rank_layers(reader, text, activations, runtime, settings.seed, plan.stand_in)
        state.ranking = list(map(asdict, ranks))
    ranking = [LayerRank(**rank) for rank in state.ranking or []]
    if ranking:
        plan = plan.ranked([rank.layer for rank in ranking])
        say(f"Converting layers {', '.join(map(str, plan.chosen_layers or []))}.")
    layerwise = LayerwisePass(reader, plan.converted, text, activations, runtime, settings.seed)
    streams = [(stream, index) for stream in (SOURCE, CONVERTED) for index in range(len(text.batches))]
    if first := len(state.reports):
        state.restore(activations, streams)

    started = time.perf_counter()
    for layer in track(range(first, layers), f"Fitting on {text.tokens:,} tokens of {text.name}"):
        tensors, report = layerwise.convert_layer(layer, plan.replace)
        state.record(tensors, asdict(report), activations, streams)
        seconds_a_layer = (time.perf_counter() - started) / (layer + 1 - first)
        say(
            _describe(
                report,
                layers,
                seconds_a_layer,
                settings.tune * layers * tuning_cost(text.tokens, text.seq_len),
            )
        )

    new_tensors, quality, tuning = _finish(plan, state, layerwise, reader, text, runtime)
    assert quality.kl is not None and quality.worst_window_kl is not None and quality.baseline_perplexity
    return new_tensors, Calibration(
        data=text.name,
        data_sha256=text.digest,
        tokens=text.tokens,
        held_out_tokens=text.sequences("held_out").numel(),
        seq_len=text.seq_len,
        device=str(runtime.device),
        dtype=runtime.dtype_name,
        resumed_from_layer=first,
        kl=quality.kl,
        worst_window_kl=quality.worst_window_kl,
        perplexity=quality.perplexity,
        source_perplexity=quality.baseline_perplexity,
        layers=[LayerReport.from_json(report) for report in state.reports],
        tuning=tuning,
        ranking=ranking or None,
        warnings=text.warnings,
    )


def _open_state(
    source: Source, plan: LayerPlan, text: CalibrationText, saves: Path, resume: bool
) -> FitState:
    identity = {
        "source": source.digest[:16],
        **plan.settings.shape_settings(),
        "groups": plan.converted.largest_shape.cached_heads,
        "seed": plan.settings.seed,
        "tokens": text.tokens,
        "seq_len": text.seq_len,
        "text": text.digest[:16],
    }
    state = FitState(saves, identity, text.text_format)
    if state.has_saved_layers and resume:
        state.resume()
        say(f"Resuming with {len(state.reports)} of {plan.converted.layers} layers done.")
    elif state.has_saved_layers:
        say("Starting again. To keep the unfinished run's layers, interrupt this one now and add --resume.")
    return state


def _describe(report: LayerReport, layers: int, seconds_a_layer: float, tuning_in_layers: float) -> str:
    dropped = "".join(f", dropped the {step.name} step" for step in report.steps if not step.kept)
    left = layers - report.layer - 1 + tuning_in_layers
    errors = f"held-out error {report.error:.3f}, worst sequence {report.worst_window_error:.3f}"
    time_left = f"; {format_duration(left * seconds_a_layer)} left" if left else ""
    return f"Layer {report.layer}: {errors}{dropped}{time_left}"


def _finish(
    plan: LayerPlan,
    state: FitState,
    layerwise: LayerwisePass,
    reader: TensorReader,
    text: CalibrationText,
    runtime: Runtime,
) -> tuple[NewTensors, Quality, Tuning | None]:
    """Score the fit on held-out text, then tune its gains, and keep them if that score improves."""
    norm, activations = layerwise.source.final_norm(reader), layerwise.activations
    head = Head.read(reader).to(runtime.device, torch.float32)
    held_out = text.indices("held_out")
    theirs, ours = (
        [sequence for index in held_out for sequence in norm(activations[stream, index])]
        for stream in (SOURCE, CONVERTED)
    )

    def scored(states: list[Tensor]) -> tuple[Quality, float]:
        compared = (
            FinalStates("The converted model", states, head),
            FinalStates("The source model", theirs, head),
        )
        quality = score(text.sequences("held_out"), *compared)
        assert quality.kl is not None
        return quality, quality.kl

    def untuned(layer: int | None) -> dict[str, Tensor]:
        return {} if layer is None else state.tensors(layer)

    quality, kl = scored(ours)
    if not plan.settings.tune:
        return untuned, quality, None
    precise = [report["attention_in_fp32"] for report in state.reports]
    model = FittedModel(reader, BlockLoader(plan.converted, runtime), state.tensors, precise)
    tuner = GainTuner(model, norm, head, activations, runtime)
    steps = tuner.tune(text, kl)
    tuned_quality, tuned_kl = scored(tuner.final_states([text.batches[index].tokens for index in held_out]))
    tuning = Tuning(steps, kl, tuned_kl, kept=tuned_kl < kl)
    verdict = "" if tuning.kept else ", so it is dropped"
    say(f"Tuning the gains took held-out KL from {kl:.3f} to {tuned_kl:.3f}{verdict}.")
    return (tuner.tensors, tuned_quality, tuning) if tuning.kept else (untuned, quality, tuning)
