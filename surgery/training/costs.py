"""What a training run will cost, from the configs alone. No weights are read."""

from surgery.architecture.model import DTYPE_BYTES
from surgery.checkpoint.tokenizer import require_same_vocabulary
from surgery.common.runtime import Runtime
from surgery.inference.costs import ModelSize, Work
from surgery.inference.loss import chunk_logits
from surgery.results.estimate import Estimate
from surgery.text.generated import Generation
from surgery.text.sources import open_corpora
from surgery.training.distributed import sharding_wanted
from surgery.training.parts import projections
from surgery.training.plan import TrainingJob, launched_processes
from surgery.training.text import open_mixture

# A step's time over its arithmetic at the rate of a large matrix product. Measured on CPUs.
STEP_COST = 1.6
LOGIT_CHUNKS_HELD = 4
# What a block keeps of each token for the backward pass, in multiples of its two widths.
KEPT_HIDDEN, KEPT_MLP = 8, 3


def estimate_training(job: TrainingJob, runtime: Runtime) -> Estimate:
    require_same_vocabulary(job.source, job.teacher, "--teacher")
    processes, student = launched_processes(), ModelSize.of(job.source.architecture)
    download = sum(source.download_bytes() for source in (job.source, job.teacher) if source)
    memory = _memory(job, runtime, processes if sharding_wanted(runtime) else 1)
    work = Work(download, _disk(job), memory, student.stored_bytes)  # the checkpoint is mapped while it loads
    flops = (3 if job.settings.gradient_checkpointing else 2) * student.flops(job.tokens, job.seq_len)
    if job.teacher and job.distils:
        flops += ModelSize.of(job.teacher.architecture).flops(job.tokens, job.seq_len)
    work.flops = STEP_COST * (flops + 2 * job.tokens * _trained_parameters(job)) / processes
    if job.settings.data is not None:
        open_mixture(job, *open_corpora(job.source, job.settings))  # a bad text is refused now
    elif job.teacher:
        generation = Generation.of(job.teacher, job.written_text.samples, runtime)
        work.flops += generation.flops
        work.device_memory = max(memory, generation.memory_bytes)
    return work.estimate(runtime)


def require_disk(job: TrainingJob) -> None:
    job.output.require_space(_disk(job), saved="step-*/*")


def _disk(job: TrainingJob) -> int:
    """A save is fp32 weights and two moments. One stays until the next, or the output, is complete."""
    save = 12 * _trained_parameters(job)
    return save + max(save, ModelSize.of(job.source.architecture).stored_bytes)


def _memory(job: TrainingJob, runtime: Runtime, shards: int) -> int:
    architecture, settings, width = job.source.architecture, job.settings, DTYPE_BYTES[runtime.dtype_name]
    trained = _trained_parameters(job)
    frozen = ModelSize.of(architecture).parameters - (0 if settings.train == "lora" else trained)
    teacher = ModelSize.of(job.teacher.architecture).parameters * width if job.teacher and job.distils else 0
    if shards > 1:
        weights = (4 * frozen + teacher + 16 * trained) // shards
    elif teacher:
        # A conversion may have changed attention and the MLP's output. The rest is the teacher's.
        changed = architecture.layers * architecture.hidden * architecture.mlp_width
        changed += architecture.attention_parameters if settings.train == "lora" else 0
        weights = teacher + width * min(frozen, changed) + 16 * trained
    else:
        weights = width * frozen + 16 * trained
    block = KEPT_HIDDEN * architecture.hidden + KEPT_MLP * architecture.mlp_width
    kept = block + architecture.layers * (architecture.hidden if settings.gradient_checkpointing else block)
    activations = job.micro_batch_size * job.seq_len * kept * width
    layers = 2 if settings.gradient_checkpointing else architecture.layers
    activations += job.micro_batch_size * job.seq_len**2 * layers * ModelSize.of(architecture).pair_bytes
    return weights + activations + 4 * LOGIT_CHUNKS_HELD * chunk_logits(runtime.device)


def _trained_parameters(job: TrainingJob) -> int:
    architecture = job.source.architecture
    if job.settings.train == "lora":
        return job.settings.lora_rank * sum(map(sum, projections(architecture).values()))
    return (
        ModelSize.of(architecture).parameters
        if job.settings.train == "all"
        else architecture.attention_parameters
    )
