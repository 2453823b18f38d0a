"""What a training run will cost, from configs and a moment's timing of the device. No weights are read."""

from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.checkpoint.loading import count_parameters
from surgery.common.runtime import Runtime
from surgery.conversion.estimation import WRITING_COST
from surgery.data.format1 import open_corpora
from surgery.inference.loss import chunk_logits
from surgery.results.estimate import INTERPRETER_BYTES, Estimate
from surgery.text.generated import GenerationPlan, require_room
from surgery.training.distributed import sharding_wanted
from surgery.training.parts import projections
from surgery.training.plan import TrainingPlan, launched_processes
from surgery.training.text import default_plan, generation_settings, open_mixture, require_shared_vocabulary

# A step's time over its arithmetic at the rate of a large matrix product. Measured on CPUs.
STEP_COST = 1.6
LOGIT_CHUNKS_HELD = 4
# What a block keeps of each token for the backward pass, in multiples of its two widths.
KEPT_HIDDEN, KEPT_MLP = 8, 3


def estimate_training(plan: TrainingPlan, runtime: Runtime) -> Estimate:
    require_shared_vocabulary(plan)
    processes = launched_processes()
    memory = _memory(plan, runtime, processes if sharding_wanted(runtime) else 1)
    work = STEP_COST * plan.tokens * _flops_a_token(plan) / processes
    if plan.settings.data is not None:
        # A bad text is refused now.
        open_mixture(plan, *open_corpora(plan.model, plan.settings, plan.text_format))
    elif plan.teacher:
        asked = default.generation_settings if (default := default_plan(plan)) else generation_settings(plan)
        writing = GenerationPlan.of(plan.teacher.architecture, asked, runtime)
        require_room(plan.teacher, writing, runtime)
        memory = max(memory, writing.memory_bytes)
        work += WRITING_COST * 2 * writing.samples * writing.length * _parameters(plan.teacher.architecture)
    on_cpu = runtime.device.type == "cpu"
    return Estimate(
        download_bytes=sum(source.download_bytes() for source in (plan.model, plan.teacher) if source),
        disk_bytes=_disk(plan),
        # The checkpoint is mapped while it loads.
        memory_bytes=INTERPRETER_BYTES + (memory if on_cpu else _stored_bytes(plan.model.architecture)),
        device=str(runtime.device),
        device_memory_bytes=None if on_cpu else memory,
        seconds=work / runtime.flops_a_second(),
    )


def require_disk(plan: TrainingPlan) -> None:
    """Refuse now what would fill the disk hours later. An earlier save counts as free."""
    saved = sum(path.stat().st_size for path in plan.output.unfinished.glob("step-*/*"))
    plan.output.require_space(_disk(plan) - saved)


def _disk(plan: TrainingPlan) -> int:
    """A save is fp32 weights and two moments. One stays until the next, or the output, is complete."""
    save = 12 * _trained_parameters(plan)
    return save + max(save, _stored_bytes(plan.model.architecture))


def _memory(plan: TrainingPlan, runtime: Runtime, shards: int) -> int:
    architecture, settings, width = plan.model.architecture, plan.settings, DTYPE_BYTES[runtime.dtype_name]
    trained = _trained_parameters(plan)
    frozen = _parameters(architecture) - (0 if settings.train == "lora" else trained)
    teacher = _parameters(plan.teacher.architecture) * width if plan.teacher and plan.distils else 0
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
    activations = plan.micro_batch_size * plan.seq_len * kept * width
    return weights + activations + 4 * LOGIT_CHUNKS_HELD * chunk_logits(runtime.device)


def _flops_a_token(plan: TrainingPlan) -> int:
    def forward(architecture: Architecture) -> int:
        attention = architecture.layers * plan.seq_len * architecture.query_heads * architecture.head_dim
        head = architecture.setting("vocab_size") * architecture.hidden
        return 2 * (count_parameters(architecture)[0] + head + attention)

    student = (2 + plan.settings.gradient_checkpointing) * forward(plan.model.architecture)
    teacher = forward(plan.teacher.architecture) if plan.teacher and plan.distils else 0
    return student + teacher + 2 * _trained_parameters(plan)


def _trained_parameters(plan: TrainingPlan) -> int:
    architecture = plan.model.architecture
    if plan.settings.train == "lora":
        return plan.settings.lora_rank * sum(map(sum, projections(architecture).values()))
    return _parameters(architecture) if plan.settings.train == "all" else architecture.attention_parameters


def _parameters(architecture: Architecture) -> int:
    return sum(count_parameters(architecture))


def _stored_bytes(architecture: Architecture) -> int:
    return _parameters(architecture) * DTYPE_BYTES[architecture.dtype]
