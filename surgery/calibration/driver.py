"""Run the calibration pass from the first layer or the last saved one, and score the result."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import psutil
import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.calibration.held_out import HeldOutScores
from surgery.calibration.layerwise import CONVERTED, SOURCE, LayerwisePass
from surgery.calibration.state import FIT_STATE, FitState
from surgery.calibration.tuning import FittedModel, Tuner, tuning_cost
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import text_format
from surgery.common.progress import say, track
from surgery.common.runtime import Runtime, memory_advice
from surgery.common.units import format_duration
from surgery.inference.activations import Activations
from surgery.inference.block_loader import BlockLoader
from surgery.inference.head import Head
from surgery.inference.quality import mean
from surgery.methods.layer import Layer, Replacement
from surgery.planner.rounds import Rounds
from surgery.planner.search import Choice, search_layers
from surgery.results.calibration import Calibration, LayerRank, LayerReport, SearchPoint, Tuning
from surgery.settings.convert import ConvertSettings
from surgery.text.batches import CalibrationText
from surgery.text.fitting import choose_text, search_text, unseen_text, without_refits
from surgery.text.spec import context_of

# The tensors that differ from the source's in a block, or with None, outside the blocks.
NewTensors = Callable[[int | None], dict[str, Tensor]]

ACTIVATION_SHARE_OF_RAM = ACTIVATION_SHARE_OF_DEVICE = 1 / 3
MOST_ACTIVATIONS_ON_CPU = 2**31  # beside a CPU's arithmetic, reading the rest from files takes little time
# On a device, a layer takes less time than saving its hidden states would, so they are saved this seldom.
SAVE_EVERY_SECONDS = 300


class LayerPlan(Protocol):
    """All that calibration knows about a conversion."""

    @property
    def settings(self) -> ConvertSettings: ...
    @property
    def converted(self) -> Architecture: ...
    @property
    def choice(self) -> Choice | None:
        """Set while the layers have yet to be chosen by measurement."""

    @property
    def chosen_layers(self) -> list[int] | None: ...
    def ranked(self, ranking: list[int]) -> "LayerPlan": ...
    def replace(self, layer: Layer) -> Replacement: ...


def activation_budget(runtime: Runtime) -> int:
    share = int(ACTIVATION_SHARE_OF_RAM * psutil.virtual_memory().available)
    return min(share, MOST_ACTIVATIONS_ON_CPU) if runtime.device.type == "cpu" else share


def device_budget(runtime: Runtime) -> int:
    """MPS shares the host's memory."""
    return (
        0
        if runtime.device.type in ("cpu", "mps")
        else int(ACTIVATION_SHARE_OF_DEVICE * runtime.free_memory())
    )


def open_activations(scratch: Path, runtime: Runtime) -> Activations:
    return Activations(scratch, activation_budget(runtime), runtime.device, device_budget(runtime))


@torch.no_grad()
@memory_advice("Lower --seq-len or choose another --device. Finished layers are kept for --resume.")
def calibrate(
    source: Source,
    plan: LayerPlan,
    saves: Path,
    resume: bool,
    scratch: Path,
    text: CalibrationText | None,
    deadline: float,
) -> tuple[NewTensors, Calibration]:
    """Finished layers go to `saves`, and activations that outgrow memory to `scratch`.

    Distilling ends at `deadline`, by `time.perf_counter`.
    """
    settings, layers, searched = plan.settings, plan.converted.layers, None
    runtime = Runtime.choose(settings.device, settings.dtype)
    whole = text or choose_text(source, settings, runtime, text_format(saves / FIT_STATE, resume))
    text = whole if settings.changes_weights else without_refits(whole)
    unseen = unseen_text(source, settings, runtime) if text.text_format > 1 else None
    reader = TensorReader(source)
    state = _open_state(source, plan, text, saves, resume, runtime)
    activations = open_activations(scratch, runtime)
    if (choice := plan.choice) and state.ranking is None:
        started = runtime.clock()
        ranks, curve = search_layers(
            Rounds(source, search_text(source, settings, whole), activations, runtime), choice
        )
        state.ranking, state.curve, searched = (
            list(map(asdict, ranks)),
            list(map(asdict, curve)),
            runtime.clock() - started,
        )
        state.write()
    ranking = [LayerRank(**rank) for rank in state.ranking or []]
    if ranking:
        plan = plan.ranked([rank.layer for rank in ranking])
        say(f"Converting layers {', '.join(map(str, plan.chosen_layers or []))}.")
    layerwise = LayerwisePass(reader, plan.converted, text, activations, runtime, settings)
    streams = [(stream, index) for stream in (SOURCE, CONVERTED) for index in range(len(text.batches))]
    if first := len(state.reports):
        state.restore(activations, streams)

    started = saved = time.perf_counter()
    for layer in track(
        range(first, layers),
        f"Fitting on {text.tokens:,} tokens of {text.name}",
    ):
        tensors, report = layerwise.convert_layer(layer, plan.replace)
        state.record(tensors, asdict(report))
        if runtime.device.type == "cpu" or time.perf_counter() - saved > SAVE_EVERY_SECONDS:
            state.save(activations, streams)
            saved = time.perf_counter()
        seconds_a_layer = (time.perf_counter() - started) / (layer + 1 - first)
        say(
            _describe(
                report,
                layers,
                seconds_a_layer,
                settings.tune * settings.changes_weights * layers * tuning_cost(text.seq_len),
            )
        )

    new_tensors, scores, tuning = _finish(plan, state, layerwise, reader, text, unseen, runtime, deadline)
    return new_tensors, Calibration(
        data=text.name,
        data_sha256=text.digest,
        tokens=text.tokens,
        held_out_tokens=sum(map(len, text.sequences("held_out"))),
        seq_len=text.seq_len,
        device=str(runtime.device),
        dtype=runtime.dtype_name,
        resumed_from_layer=first,
        **scores.figures(),
        context=text.span,
        curve=[SearchPoint(**point) for point in state.curve],
        search_seconds=searched,
        runtimes=state.runtimes,
        layers=[LayerReport.from_json(report) for report in state.reports],
        tuning=tuning,
        ranking=ranking or None,
        warnings=text.warnings,
    )


def _open_state(
    source: Source, plan: LayerPlan, text: CalibrationText, saves: Path, resume: bool, runtime: Runtime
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
    if text.text_format > 1:
        identity["context"] = context_of(source.architecture, plan.settings)
    state = FitState(
        saves,
        identity,
        {"text_format": text.text_format, "asked_tokens": plan.settings.tokens},
        runtime.label,
    )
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
    unseen: CalibrationText | None,
    runtime: Runtime,
    deadline: float,
) -> tuple[NewTensors, HeldOutScores, Tuning | None]:
    """Score the fit on held-out text, then distil it, and keep that if the scores improve."""
    norm, activations = layerwise.source.final_norm(reader), layerwise.activations
    head, indices = Head.read(reader).to(runtime.device, torch.float32), text.indices("held_out")
    held_out = [text.batches[index] for index in indices]
    theirs, ours = ([norm(activations[stream, index]) for index in indices] for stream in (SOURCE, CONVERTED))

    def untuned(layer: int | None) -> dict[str, Tensor]:
        return {} if layer is None else state.tensors(layer)

    before = HeldOutScores.of(held_out, ours, theirs, head)
    if not (plan.settings.tune and plan.settings.changes_weights):
        return untuned, before, None
    if time.perf_counter() >= deadline:
        say("--max-time has passed, so the fit is not distilled.")
        return untuned, before, None

    precise = [report["attention_in_fp32"] for report in state.reports]
    changed = [n for n, shape in enumerate(plan.converted.shapes) if shape != reader.architecture.shapes[n]]
    model = FittedModel(
        reader,
        BlockLoader(plan.converted, runtime, plan.settings.cache_bits),
        state.tensors,
        precise,
        changed,
    )
    # The few answers of recall can have a far higher KL than the rest, which would overstate the damage.
    kl = statistics.median(before.kl_by_kind.values() or [before.weighted_kl])
    for index in range(len(text.batches)):  # their room goes to the optimiser's state
        for stream in (CONVERTED, *[SOURCE] * bool(unseen)):
            activations.discard((stream, index))
    tuner = Tuner(model, norm, head, activations, runtime, kl)
    if unseen:
        tuner.run_source(unseen)
    steps = tuner.tune(unseen or text, deadline)
    tried = {}
    for shares in tuner.shares:
        tuner.keep(shares)
        tried[shares] = HeldOutScores.of(held_out, tuner.final_states(held_out), theirs, head)
    best, after = min(tried.items(), key=lambda each: (not each[1].improves_on(before), each[1].weighted_kl))
    tuner.keep(best)
    tuning = Tuning(steps, mean(before.ours.kl), mean(after.ours.kl), kept=after.improves_on(before))
    changes = "".join(
        f"; {name} {kl:.3f} to {after.kl_by_kind[name]:.3f}" for name, kl in before.kl_by_kind.items()
    )
    verdict = "" if tuning.kept else ", so it is dropped"
    say(
        f"Distilling took held-out KL from {tuning.kl_before:.3f} to {tuning.kl_after:.3f}{changes}{verdict}."
    )
    return (tuner.tensors, after, tuning) if tuning.kept else (untuned, before, tuning)
