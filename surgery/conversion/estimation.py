"""What a conversion will cost, from the config and a moment's timing of the device. No weights are read."""

from dataclasses import replace
from math import prod

import torch

from surgery.architecture.model import DTYPE_BYTES
from surgery.calibration.batches import BATCH_TOKENS, PREFIX_SHARES
from surgery.calibration.driver import activation_budget
from surgery.calibration.ranking import ranking_cost
from surgery.calibration.text import draw_sequences
from surgery.calibration.tuning import tuning_cost
from surgery.checkpoint.loading import count_parameters
from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.checkpoint.writer import SHARD_BYTES
from surgery.common.runtime import Runtime
from surgery.conversion.planning import Plan
from surgery.data.format1 import open_corpora
from surgery.data.lengths import text_shape
from surgery.data.rows import Omissions
from surgery.inference.generated_text import GenerationPlan, require_room
from surgery.results.estimate import DISK_BYTES_A_SECOND, INTERPRETER_BYTES, Estimate

# Work in multiples of a forward pass's arithmetic at the rate of a large matrix product. Measured on CPUs.
FIT_COST = 3
SOLVING_COST = 1.5  # which 16-bit hardware does not speed up
TUNING_COST = 5
WRITING_COST = 3
RANKING_COST = 2


def estimate(plan: Plan) -> Estimate:
    source, settings = plan.source, plan.settings
    sizes, download = _Sizes(plan), source.download_bytes()
    if not settings.calibrates:
        memory = INTERPRETER_BYTES + max(2 * SHARD_BYTES, sizes.embedding * sizes.stored)
        return Estimate(download, sizes.output, memory, "cpu", None, sizes.output / DISK_BYTES_A_SECOND)

    runtime = Runtime.choose(settings.device, settings.dtype)
    host, device = min(sizes.activations, activation_budget()), sizes.working_set(runtime)
    work: float = FIT_COST * sizes.forward_flops
    on_cpu = runtime.device.type == "cpu"
    if on_cpu:
        device += host
    if settings.data is None:
        writing = GenerationPlan.of(source.architecture, settings, runtime)
        require_room(source, writing, runtime)
        device = max(device, writing.memory_bytes)
        work += WRITING_COST * 2 * sizes.tokens * (sizes.in_blocks + sizes.embedding)
    else:
        draw_sequences(
            source, settings, *open_corpora(source, settings, TEXT_FORMAT), Omissions()
        )  # a bad text is refused now
    length = text_shape(source.architecture, settings)[1]
    work += sizes.tokens * plan.shapes.extra_flops
    if not plan.shapes.layers_known:
        work += RANKING_COST * ranking_cost(plan.converted.layers, sizes.tokens, length) * sizes.forward_flops
    solving = SOLVING_COST * sizes.forward_flops / replace(runtime, dtype=torch.float32).flops_a_second()
    if settings.tune:
        work += TUNING_COST * sizes.forward_flops * tuning_cost(sizes.tokens, length)
    written = sizes.output + source.architecture.layers * 2 * sizes.stream
    return Estimate(
        download_bytes=download,
        disk_bytes=sizes.disk,
        memory_bytes=INTERPRETER_BYTES + (device if on_cpu else host),
        device=str(runtime.device),
        device_memory_bytes=None if on_cpu else device,
        seconds=work / runtime.flops_a_second() + solving + written / DISK_BYTES_A_SECOND,
    )


def require_disk(plan: Plan) -> None:
    """Refuse now what would fill the disk hours later. Layers that are already saved count as free."""
    saved = sum(path.stat().st_size for path in plan.output.unfinished.rglob("*"))
    plan.output.require_space(_Sizes(plan).disk - saved)


class _Sizes:
    def __init__(self, plan: Plan) -> None:
        architecture = plan.source.architecture
        self._plan, self._hidden = plan, architecture.hidden
        self.in_blocks, outside = count_parameters(architecture)
        self.embedding = architecture.setting("vocab_size") * self._hidden
        self.stored = DTYPE_BYTES[architecture.dtype]
        added = max(0, plan.converted.attention_parameters - architecture.attention_parameters)
        self.output = (self.in_blocks + outside + added) * self.stored
        self._block = self.in_blocks // architecture.layers
        self._attention = plan.converted.attention_parameters // architecture.layers
        self._mlp_width = architecture.mlp_width

    @property
    def tokens(self) -> int:
        return prod(text_shape(self._plan.source.architecture, self._plan.settings))

    @property
    def stream(self) -> int:
        """One fp32 hidden state for every token."""
        return int(self.tokens * (1 + sum(PREFIX_SHARES.values()))) * self._hidden * 4

    @property
    def activations(self) -> int:
        """Two streams, before and after attention, and the MLP's activations."""
        return 4 * self.stream + self.stream * self._mlp_width // self._hidden

    @property
    def disk(self) -> int:
        new_tensors = self._plan.converted.layers * (self._attention + self._hidden * self._mlp_width)
        spilled = max(0, self.activations - activation_budget())
        return self.output + new_tensors * self.stored + 4 * self.stream + spilled

    @property
    def forward_flops(self) -> int:
        architecture = self._plan.source.architecture
        _, length = text_shape(architecture, self._plan.settings)
        attention = architecture.layers * length * architecture.query_heads * architecture.head_dim
        return 2 * self.tokens * (self.in_blocks + attention)

    def working_set(self, runtime: Runtime) -> int:
        """Two copies of a block, the MLP's normal equations and their factor, and a batch in flight."""
        batch = max(BATCH_TOKENS, text_shape(self._plan.source.architecture, self._plan.settings)[1])
        solving = 4 * self._mlp_width * (2 * self._mlp_width + 3 * self._hidden + 4 * batch)
        block = self._block * (self.stored + 2 * DTYPE_BYTES[runtime.dtype_name])
        return max(block + solving, self.embedding * (4 + self.stored))
