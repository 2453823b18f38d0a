"""What a conversion will cost, from the config and a moment's timing of the device. No weights are read."""

import math
from bisect import bisect_right
from dataclasses import replace
from math import prod

import torch

from surgery.architecture.model import DTYPE_BYTES
from surgery.calibration.driver import activation_budget, device_budget
from surgery.calibration.layerwise import OBSERVED_SEQUENCES
from surgery.calibration.state import FIT_STATE
from surgery.calibration.tuning import STEP_TOKENS, tuning_cost
from surgery.checkpoint.loading import count_parameters
from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.checkpoint.writer import SHARD_BYTES
from surgery.common.json_yaml import read_json
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.common.units import format_duration
from surgery.conversion.planning import Plan
from surgery.data.format1 import open_corpora
from surgery.data.rows import Omissions
from surgery.results.estimate import DISK_BYTES_A_SECOND, INTERPRETER_BYTES, Estimate
from surgery.text.batches import BATCH_TOKENS, PREFIX_SHARES
from surgery.text.fitting import draw_sequences, text_plan, unseen_plan
from surgery.text.generated import GenerationPlan, require_room
from surgery.text.spec import DEFAULT_TOKENS, LONGEST_LENGTH, context_of, search_length, text_shape

# Work in multiples of a forward pass's arithmetic at the rate of a large matrix product. Measured on CPUs.
FIT_COST = 3
CHECKED_SHARE = 0.3  # of that, when the weights stay as they are
SOLVING_COST = 1  # which 16-bit hardware does not speed up
OBSERVING_COST = 3.5  # nor this, which is only for the few sequences that statistics read
UNACCELERATED_WIDTH = 300  # nor the work between products, whose share is about this over the hidden size
TUNING_COST = 5
WRITING_COST = 2
SEARCH_COST = 1.5 * 36  # in documents of the search's length
SEARCH_ROUNDS = 8
PLANNING_COST = 1.5 * SEARCH_COST
BUS_BYTES_A_SECOND = 10**10  # between host and device, from memory that is not pinned
STREAM_COPIES = 36  # of the hidden stream in each layer, if none of it stays on the device
FEWEST_TIMED_TOKENS, MOST_TIMED_TOKENS, TIMED_STEP = 2**12, 2**23, 2**10


def estimate(plan: Plan, checks_text: bool = True) -> Estimate:
    source, settings = plan.source, plan.settings
    sizes, download = _Sizes(plan), source.download_bytes()
    if not settings.calibrates:
        memory = INTERPRETER_BYTES + max(2 * SHARD_BYTES, sizes.embedding * sizes.stored)
        return Estimate(download, sizes.output, memory, "cpu", None, sizes.output / DISK_BYTES_A_SECOND)

    runtime = Runtime.choose(settings.device, settings.dtype)
    host, device = min(sizes.activations, activation_budget(runtime)), sizes.working_set(runtime)
    fits, text = settings.changes_weights, text_plan(source, settings, runtime)
    work: float = FIT_COST * sizes.forward_flops * (1 if fits else CHECKED_SHARE)
    on_cpu = runtime.device.type == "cpu"
    resident = min(sizes.activations + sizes.output, device_budget(runtime))
    device += host if on_cpu else resident
    moved = 0 if on_cpu else sizes.transfers(resident)
    if text.generates if text else settings.data is None:
        writing = GenerationPlan.of(
            source.architecture, text.generation_settings if text else settings, runtime
        )
        require_room(source, writing, runtime)
        device = max(device, writing.memory_bytes)
        unseen = unseen_plan(source, settings, runtime)
        sampled = writing.samples * writing.length + (unseen.tokens if unseen else 0)
        work += WRITING_COST * 2 * sampled * (sizes.in_blocks + sizes.embedding)
    if settings.data and checks_text:
        # A bad text is refused now.
        draw_sequences(source, settings, *open_corpora(source, settings, TEXT_FORMAT), Omissions())
    length = text.length if text and not settings.data else text_shape(source.architecture, settings)[1]
    work += sizes.tokens * plan.shapes.extra_flops
    if not plan.shapes.layers_known or settings.has_budget:
        searched = search_length(source.architecture, settings)
        work += (PLANNING_COST if settings.has_budget else SEARCH_COST) * sizes.flops_of(searched, searched)
    observed = min(1, OBSERVED_SEQUENCES * length / sizes.tokens)
    in_fp32 = fits * (SOLVING_COST + OBSERVING_COST * observed) * sizes.forward_flops
    if settings.tune and fits:
        work += TUNING_COST * sizes.forward_flops * tuning_cost(length)
    between = work * min(1, UNACCELERATED_WIDTH / source.architecture.hidden)
    computing = (work - between) / runtime.flops_a_second()
    computing += (in_fp32 + between) / replace(runtime, dtype=torch.float32).flops_a_second()
    written = sizes.output + source.architecture.layers * 2 * sizes.stream * on_cpu
    return Estimate(
        download_bytes=download,
        disk_bytes=sizes.disk,
        memory_bytes=INTERPRETER_BYTES + (device if on_cpu else host),
        device=str(runtime.device),
        device_memory_bytes=None if on_cpu else device,
        seconds=computing + written / DISK_BYTES_A_SECOND + moved / BUS_BYTES_A_SECOND,
        transfer_bytes=moved or None,
    )


def within_time(plan: Plan) -> Plan:
    """With the tokens that --max-time allows. A resumed run keeps those that it began with."""
    settings = plan.settings
    if not settings.max_time or settings.tokens or not settings.calibrates:
        return plan

    def with_tokens(tokens: int) -> Plan:
        return replace(plan, shapes=replace(plan.shapes, settings=settings.override(tokens=tokens)))

    state = plan.output.unfinished / FIT_STATE
    if plan.resume and state.is_file() and (tokens := read_json(state).get("asked_tokens")):
        return with_tokens(tokens)

    def seconds(tokens: int) -> float:
        return estimate(with_tokens(tokens), checks_text=False).seconds

    fewest = max(FEWEST_TIMED_TOKENS, 2 * (settings.seq_len or 0))
    most = MOST_TIMED_TOKENS if settings.changes_weights else DEFAULT_TOKENS
    sizes = range(fewest, max(fewest, most) + 1, TIMED_STEP)
    tokens = sizes[max(0, bisect_right(sizes, settings.max_time, key=seconds) - 1)]
    if seconds(tokens) > settings.max_time:
        say(
            f"Warning: even the fewest tokens take about {format_duration(seconds(tokens))}, over --max-time."
        )
    if settings.data:
        (encoder, corpora), length = (
            open_corpora(plan.source, settings, TEXT_FORMAT),
            text_shape(plan.source.architecture, settings)[1],
        )
        total = sum(corpus.weight for corpus in corpora)
        for corpus in corpora:
            found = corpus.sample(encoder, Omissions(), settings.seed, math.ceil(tokens / length), length)
            tokens = min(tokens, max(2 * length, int(len(found) * total / corpus.weight)))
    say(f"--max-time allows about {tokens:,} tokens.")
    return with_tokens(tokens)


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
        settings = self._plan.settings
        spilled = max(
            0, self.activations - activation_budget(Runtime.choose(settings.device, settings.dtype))
        )
        return self.output + new_tensors * self.stored + 4 * self.stream + spilled

    @property
    def longest(self) -> int:
        return min(LONGEST_LENGTH, context_of(self._plan.source.architecture, self._plan.settings))

    @property
    def forward_flops(self) -> int:
        return self.flops_of(self.tokens, text_shape(self._plan.source.architecture, self._plan.settings)[1])

    def transfers(self, resident: int) -> int:
        """Between host and device, when that many bytes of activations, and then of weights, stay there."""
        model, settings = self._plan.source.architecture, self._plan.settings
        new = (self._attention + self._hidden * self._mlp_width) * model.layers * self.stored
        spilled = max(0, 1 - resident / self.activations) * STREAM_COPIES * self.stream * model.layers
        passes = 1 + (SEARCH_ROUNDS if settings.has_budget or not self._plan.shapes.layers_known else 0)
        moved = passes * self.output + 2 * self.embedding * self.stored + new + spilled
        if settings.tune and settings.changes_weights:
            absent = self.output - max(0, resident - self.activations)
            runs_source = not settings.data
            moved += (1 + runs_source) * self.output + 2 * new + 2 * absent * (self.tokens // STEP_TOKENS)
        return int(moved)

    def flops_of(self, tokens: int, length: int) -> int:
        model = self._plan.source.architecture
        return 2 * tokens * (self.in_blocks + model.layers * length * model.query_heads * model.head_dim)

    def working_set(self, runtime: Runtime) -> int:
        """Two copies of a block, the MLP's normal equations and their factor, and a batch in flight."""
        batch = max(
            BATCH_TOKENS,
            min(self.longest, self.tokens // 4),
            text_shape(self._plan.source.architecture, self._plan.settings)[1],
        )
        solving = 4 * self._mlp_width * (2 * self._mlp_width + 3 * self._hidden + 4 * batch)
        block = self._block * (self.stored + 2 * DTYPE_BYTES[runtime.dtype_name])
        return max(block + solving, self.embedding * (4 + self.stored))
