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

from surgery.checkpoint.files import CONFIG
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.writer import ShardWriter, rounded
from surgery.common.runtime import Runtime, memory_advice
from surgery.errors import SurgeryError
from surgery.provenance import places
from surgery.provenance import record as provenance
from surgery.provenance.unfinished import going_on
from surgery.reporting.card import write_provenance
from surgery.results.estimate import Estimate
from surgery.results.training import Training, Uptraining
from surgery.training.costs import estimate_training, require_disk
from surgery.training.distributed import Distributed
from surgery.training.logger import publish_log
from surgery.training.loop import Loop
from surgery.training.parts import checkpoint_tensors
from surgery.training.plan import TrainingJob
from surgery.training.text import open_text

OUT_OF_MEMORY = (
    "Lower --micro-batch-size or --seq-len, add --gradient-checkpointing, use --train lora, "
    "or launch with FSDP. The last save is kept."
)


def uptrain_checkpoint(job: TrainingJob, started: float) -> Uptraining:
    """`started` is when --max-time began to count, by `time.perf_counter`."""
    _require_extras(job)
    with (
        memory_advice(OUT_OF_MEMORY),
        Distributed.join(job) as distributed,
        job.output.writing() if distributed.is_main else nullcontext() as folder,
    ):
        provenance.earlier_stages(job.source)  # refuses a later format before any work
        distributed.from_main(lambda: require_disk(job))
        deadline = started + (job.settings.max_time or math.inf)
        loop = going_on(
            lambda: Loop(job, open_text(job, distributed, deadline), distributed),
            job.may_discard,
            lambda: distributed.from_main(job.output.discard_work),
        )
        training = loop.run(deadline)
        trained = distributed.gathered(loop.optimiser.trained.items())
        if folder is None:
            list(trained)
        else:
            reader = TensorReader(job.source)
            _write_weights(checkpoint_tensors(trained, loop.tied_names, reader), reader, folder)
            _write_the_rest(job, training, folder)
    result = _describe(job, started, training=training)
    return replace(result, warnings=[*loop.stream.omitted.warnings(), *result.warnings])


def estimate_uptraining(job: TrainingJob, started: float) -> Uptraining:
    _require_extras(job)
    runtime = Runtime.choose(job.settings.device, job.settings.dtype)
    return _describe(job, started, estimate=estimate_training(job, runtime))


def _require_extras(job: TrainingJob) -> None:
    """accelerate would skip a missing tracker in silence."""
    tracker = job.settings.tracker
    needed = {"--train lora": "peft"} if job.settings.train == "lora" else {}
    for flag, package in (needed | {f"--tracker {tracker}": tracker}).items():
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


def _write_the_rest(job: TrainingJob, training: Training, folder: Path) -> None:
    write_side_files(job.source, job.source.architecture, folder)
    publish_log(job, folder)
    teacher = {"teacher": places.describe(job.teacher)} if job.teacher else {}
    stage = {"settings": job.recorded(), **teacher, "training": asdict(training)}
    write_provenance(folder, job, "uptrain", stage)
    # Last, so that nothing loads what a killed run leaves.
    shutil.copyfile(job.source.folder / CONFIG, folder / CONFIG)


def _describe(
    job: TrainingJob, started: float, training: Training | None = None, estimate: Estimate | None = None
) -> Uptraining:
    return Uptraining(
        model=job.source.name,
        teacher=job.teacher.name if job.teacher else None,
        output=str(job.output.path),
        objective=job.settings.objective,
        train=job.settings.train,
        steps=training.steps if training else job.steps,
        tokens=training.tokens if training else job.tokens,
        batch_size=job.batch_size,
        seq_len=job.seq_len,
        resumed_from_step=training.resumed_from_step if training else 0,
        seconds=time.perf_counter() - started,
        training=training,
        estimate=estimate,
        warnings=_warnings(job, training) if training else [],
    )


def _warnings(job: TrainingJob, training: Training) -> list[str]:
    warnings = job.source.warnings
    if training.steps < job.steps:
        warnings.append(f"--max-time ended training after {training.steps:,} of {job.steps:,} steps.")
    figure, label = ("kl", "KL") if job.distils else ("perplexity", "perplexity")
    before, after = (getattr(result, figure) for result in (training.before, training.after))
    if after > before:
        warnings.append(
            f"Training made the model worse: {label} on held-out text went from {before:,.4g} to "
            f"{after:,.4g}. Keep {job.source.name}, or try again with more text or a lower --lr."
        )
    return warnings
