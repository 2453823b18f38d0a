"""Take a model through the pass, from its first layer or its last saved one, and score the result."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import psutil
import torch
from torch import Tensor

from surgery.calibration.activations import Activations
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.layer import Method
from surgery.calibration.layerwise import CONVERTED, SOURCE, LayerwisePass
from surgery.calibration.ranking import rank_layers
from surgery.calibration.state import FitState
from surgery.calibration.text import choose_text
from surgery.calibration.tuning import FittedModel, GainTuner, tuning_cost
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import say, track
from surgery.common.runtime import Runtime, memory_advice
from surgery.common.units import format_duration
from surgery.conversion.planning import Plan
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, Quality, score
from surgery.results.calibration import Calibration, LayerRank, LayerReport, Tuning
from surgery.settings.base import LATENT_KEYS, LINEAR_KEYS

# What differs from the source in a block, or with None, outside the blocks.
NewTensors = Callable[[int | None], dict[str, Tensor]]

ACTIVATION_SHARE_OF_RAM = 1 / 3


def activation_budget() -> int:
    return int(ACTIVATION_SHARE_OF_RAM * psutil.virtual_memory().available)


@torch.no_grad()
@memory_advice("Lower --seq-len or choose another --device. Finished layers are kept for --resume.")
def calibrate(
    plan: Plan, method: Method, scratch: Path, text: CalibrationText | None = None
) -> tuple[NewTensors, Calibration]:
    """Activations that outgrow memory go to `scratch`. `text` is the plan's, if it has been made already."""
    settings, layers = plan.settings, plan.converted.layers
    runtime = Runtime.choose(settings.device, settings.dtype)
    text = text or choose_text(plan.source, settings, runtime)
    reader = TensorReader(plan.source)
    state = _open_state(plan, text)
    activations = Activations(scratch, activation_budget(), runtime.device)
    if plan.linear and plan.linear.by_measurement and state.ranking is None:
        state.ranking = list(map(asdict, rank_layers(reader, text, activations, runtime, settings.seed)))
    ranking = [LayerRank(**rank) for rank in state.ranking or []]
    if ranking:
        plan = plan.ranked([rank.layer for rank in ranking])
        say(f"Swapping layers {', '.join(map(str, plan.converted.linear))}.")
    layerwise = LayerwisePass(reader, plan.converted, text, activations, runtime, settings.seed)
    streams = [(stream, index) for stream in (SOURCE, CONVERTED) for index in range(len(text.batches))]
    if first := len(state.reports):
        state.restore(activations, streams)

    started = time.perf_counter()
    for layer in track(range(first, layers), f"Fitting on {text.tokens:,} tokens of {text.name}"):
        tensors, report = layerwise.convert_layer(layer, method)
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
    )


def _open_state(plan: Plan, text: CalibrationText) -> FitState:
    identity = {
        "source": plan.source.digest[:16],
        "method": plan.settings.method,
        "groups": plan.converted.kv_heads,
        "seed": plan.settings.seed,
        "tokens": text.tokens,
        "seq_len": text.seq_len,
        "text": text.digest[:16],
        **{key: getattr(plan.settings, key) for key in LINEAR_KEYS + LATENT_KEYS},
    }
    state = FitState(plan.output.unfinished, identity)
    if state.has_saved_layers and plan.resume:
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
    plan: Plan,
    state: FitState,
    layerwise: LayerwisePass,
    reader: TensorReader,
    text: CalibrationText,
    runtime: Runtime,
) -> tuple[NewTensors, Quality, Tuning | None]:
    """Score the fit on held-out text, and tune its gains if that text agrees."""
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
