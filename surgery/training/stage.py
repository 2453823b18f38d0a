"""The uptrain stage: from a converted checkpoint to a trained one of the same shape."""

import math
import shutil
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import CONFIG
from surgery.checkpoint.writer import ShardWriter, rounded
from surgery.common.runtime import Runtime, memory_advice
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.results.estimate import Estimate
from surgery.results.training import Training, Uptraining
from surgery.training.costs import estimate_training, require_disk
from surgery.training.distributed import Distributed
from surgery.training.logger import publish_log
from surgery.training.loop import Loop
from surgery.training.parts import checkpoint_tensors
from surgery.training.plan import TrainingPlan
from surgery.training.text import open_text

OUT_OF_MEMORY = (
    "Lower --micro-batch-size or --seq-len, add --gradient-checkpointing, use --train lora, "
    "or launch with FSDP. The last save is kept for --resume."
)


def uptrain_checkpoint(plan: TrainingPlan, started: float) -> Uptraining:
    """`started` is when --max-time began to count, by `time.perf_counter`."""
    _require_extras(plan)
    with (
        memory_advice(OUT_OF_MEMORY),
        Distributed.join(plan) as distributed,
        plan.output.writing() if distributed.is_main else nullcontext() as folder,
    ):
        provenance.earlier_stages(plan.model)  # refuses a later format before any work
        distributed.from_main(lambda: require_disk(plan))
        deadline = started + (plan.settings.max_time or math.inf)
        text = open_text(plan, distributed, deadline)
        loop = Loop(plan, text, distributed)
        training = loop.run(deadline)
        trained = distributed.gathered(loop.optimiser.trained.items())
        if folder is None:
            list(trained)
        else:
            reader = TensorReader(plan.model)
            _write_weights(checkpoint_tensors(trained, loop.tied_names, reader), reader, folder)
            _write_the_rest(plan, training, folder)
    result = _describe(plan, started, training=training)
    return replace(result, warnings=[*text.omitted.warnings(), *result.warnings])


def estimate_uptraining(plan: TrainingPlan, started: float) -> Uptraining:
    _require_extras(plan)
    runtime = Runtime.choose(plan.settings.device, plan.settings.dtype)
    return _describe(plan, started, estimate=estimate_training(plan, runtime))


def _require_extras(plan: TrainingPlan) -> None:
    """accelerate would skip a missing tracker in silence."""
    tracker = plan.settings.tracker
    for flag, package in (
        ("--train lora", plan.settings.train == "lora" and "peft"),
        (f"--tracker {tracker}", tracker),
    ):
        if package and not find_spec(package):
            raise SurgeryError(f"{flag} needs {package}. Run: pip install {package}")


def _write_weights(trained: Iterable[tuple[str, Tensor]], reader: TensorReader, folder: Path) -> None:
    """What did not train is copied from disk, so computing in 16 bits has not rounded it."""
    layers = [None, *range(reader.architecture.layers)]
    untouched = dict.fromkeys(name for layer in layers for name in reader.names(layer))
    with ShardWriter(folder, reader.stored_name) as writer:
        for name, tensor in trained:
            writer.add(name, rounded(name, tensor, reader.read(name).dtype))
            del untouched[name]
        for name in untouched:
            writer.add(name, reader.read(name))


def _write_the_rest(plan: TrainingPlan, training: Training, folder: Path) -> None:
    write_side_files(plan.model, plan.model.architecture, folder)
    publish_log(plan, folder)
    teacher = {"teacher": provenance.describe_source(plan.teacher)} if plan.teacher else {}
    inputs = {"inputs": plan.inputs()} if plan.inputs else {}
    stage = provenance.describe_stage(
        "uptrain", plan.model, plan.recorded(), **teacher, **inputs, training=asdict(training)
    )
    provenance.write_record(folder, plan.model, stage, plan.recipe, unwritten=[CONFIG])
    # Last, so that nothing loads what a killed run leaves.
    shutil.copyfile(plan.model.folder / CONFIG, folder / CONFIG)


def _describe(
    plan: TrainingPlan, started: float, training: Training | None = None, estimate: Estimate | None = None
) -> Uptraining:
    return Uptraining(
        model=plan.model.name,
        teacher=plan.teacher.name if plan.teacher else None,
        output=str(plan.output.path),
        objective=plan.settings.objective,
        train=plan.settings.train,
        steps=training.steps if training else plan.steps,
        tokens=training.tokens if training else plan.tokens,
        batch_size=plan.batch_size,
        seq_len=plan.seq_len,
        resumed_from_step=training.resumed_from_step if training else 0,
        seconds=time.perf_counter() - started,
        training=training,
        estimate=estimate,
        warnings=_warnings(plan, training) if training else [],
    )


def _warnings(plan: TrainingPlan, training: Training) -> list[str]:
    warnings = plan.model.warnings
    if training.steps < plan.steps:
        warnings.append(f"--max-time ended training after {training.steps:,} of {plan.steps:,} steps.")
    figure, label = ("kl", "KL") if plan.distils else ("perplexity", "perplexity")
    before, after = (getattr(result, figure) for result in (training.before, training.after))
    if after > before:
        warnings.append(
            f"Training made the model worse: {label} on held-out text went from {before:,.4g} to "
            f"{after:,.4g}. Keep {plan.model.name}, or try again with more text or a lower --lr."
        )
    return warnings
