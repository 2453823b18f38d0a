"""What a conversion will cost, from the config alone. No weights are read."""

import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace

from surgery.architecture.model import DTYPE_BYTES
from surgery.calibration.layerwise import OBSERVED_SEQUENCES
from surgery.calibration.tuning import STEP_TOKENS, tuning_cost
from surgery.checkpoint.writer import SHARD_BYTES
from surgery.common.json_yaml import read_json
from surgery.common.progress import say
from surgery.common.runtime import Runtime, runtime_to_estimate
from surgery.common.units import format_duration
from surgery.conversion.planning import ConvertJob
from surgery.errors import SurgeryError
from surgery.inference.activations import activation_budget, device_budget
from surgery.inference.costs import ModelSize, Work
from surgery.provenance.unfinished import FIT_STATE
from surgery.results.estimate import Estimate
from surgery.text.batches import BATCH_TOKENS, PREFIX_SHARES
from surgery.text.fitting import FitText
from surgery.text.generated import SAMPLING_COST, Generation
from surgery.text.readings import READING_TOKENS
from surgery.text.spec import DEFAULT_TOKENS, SearchSpec
from surgery.transforms.registry import TRANSFORMS

# In forward passes over the calibration text. Measured on CPUs.
FIT_COST, CHECKING_COST, TUNING_COST = 3, 0.9, 5  # checking is all that is done when the weights stay
SOLVING_COST = 1  # which 16-bit hardware does not speed up
OBSERVING_COST = 3.5  # nor this, which is only for the few sequences that statistics read
UNACCELERATED_WIDTH = 300  # nor the work between products, whose share is about this over the hidden size
SEARCH_COST = 7  # for each of its documents
SEARCH_ROUNDS = 22
STREAM_COPIES = 36  # of the hidden stream in each layer, if none of it stays on the device
FEWEST_TIMED_TOKENS, MOST_TIMED_TOKENS, TIMED_STEP = 2**12, 2**23, 2**10


def estimate(job: ConvertJob) -> Estimate:
    source, settings = job.source, job.settings
    if not settings.calibrates:
        size, output = ModelSize.of(source.architecture), _output_bytes(job)
        held = max(2 * SHARD_BYTES, size.head * DTYPE_BYTES[source.architecture.dtype])
        return Work(source.download_bytes(), output, held, disk_traffic=output).estimate(
            Runtime.choose("cpu")
        )
    fit = _Fit(job, runtime_to_estimate(settings.device, settings.dtype))
    _ = fit.text.data_digest  # refuses a bad text
    return fit.estimate()


def within_time(job: ConvertJob) -> ConvertJob:
    """With the tokens that --max-time allows. A resumed run keeps those that it began with."""
    settings = job.settings
    if not settings.max_time or settings.tokens or not settings.calibrates:
        return job

    def with_tokens(tokens: int) -> ConvertJob:
        return replace(job, request=replace(job.request, settings=settings.override(tokens=tokens)))

    def seconds(tokens: int) -> float:
        return _Fit(with_tokens(tokens)).estimate().seconds

    state = job.output.unfinished / FIT_STATE
    with suppress(SurgeryError, KeyError):
        saved = read_json(state)
        if saved["asked_tokens"] and (job.resume or saved["max_time"] == settings.max_time):
            return with_tokens(saved["asked_tokens"])
    fewest = max(FEWEST_TIMED_TOKENS, 2 * (settings.seq_len or 0))
    most = MOST_TIMED_TOKENS if settings.changes_weights else DEFAULT_TOKENS
    sizes = range(fewest, max(fewest, most) + 1, TIMED_STEP)
    tokens = sizes[max(0, bisect_right(sizes, settings.max_time, key=seconds) - 1)]
    if (needed := seconds(tokens)) > settings.max_time:
        say(f"Warning: even the fewest tokens take about {format_duration(needed)}, over --max-time.")
    text = _Fit(job).text
    for share, found in text.pools(math.ceil(tokens / text.spec.length)):
        tokens = min(tokens, max(2 * text.spec.length, int(len(found) / share)))
    say(f"--max-time allows about {tokens:,} tokens.")
    return with_tokens(tokens)


def require_disk(job: ConvertJob) -> None:
    job.output.require_space(_Fit(job).disk, saved="**/*")


def _output_bytes(job: ConvertJob) -> int:
    model = job.source.architecture
    added = max(0, job.converted.attention_parameters - model.attention_parameters)
    return ModelSize.of(model).stored_bytes + added * DTYPE_BYTES[model.dtype]


class _Fit:
    def __init__(self, job: ConvertJob, runtime: Runtime | None = None) -> None:
        self._job, self._settings, self._model = job, job.settings, job.source.architecture
        self.runtime = runtime or Runtime.choose(job.settings.device, job.settings.dtype)
        self.text, self._size = FitText(job.source, job.settings, self.runtime), ModelSize.of(self._model)
        self._output, self._itemsize = _output_bytes(job), DTYPE_BYTES[self._model.dtype]
        self._searches = (
            bool(job.request.candidates) or job.settings.has_budget or job.settings.only_summarises
        )
        self._distils = job.settings.tune and job.settings.changes_weights
        hidden, width = self._model.hidden, self._model.mlp_width
        self._new_bytes = (
            job.converted.attention_parameters + self._model.layers * hidden * width
        ) * self._itemsize
        # A stream has a hidden state in fp32 for each token. A pass holds four, and the MLP's activations.
        self._stream = int(self.text.spec.tokens * (1 + sum(PREFIX_SHARES.values()))) * hidden * 4
        self._activations = 4 * self._stream + self._stream * width // hidden

    @property
    def disk(self) -> int:
        spilled = max(0, self._activations - activation_budget(self.runtime))
        return self._output + self._new_bytes + 4 * self._stream + spilled

    def estimate(self) -> Estimate:
        work = Work(
            self._job.source.download_bytes(), self.disk, self._working_set(), disk_traffic=self._output
        )
        work.host_memory = min(self._activations, activation_budget(self.runtime))
        if self.runtime.device.type == "cpu":
            work.device_memory += work.host_memory
            work.disk_traffic += 2 * self._stream * self._model.layers
        else:
            resident = min(self._activations + self._output, device_budget(self.runtime))
            work.device_memory += resident
            work.transfers = self._transfers(resident)
        flops, in_float32 = self._passes()
        for spec in filter(None, (self.text.sampled_spec, self.text.unseen_spec)):
            generation = Generation.planned(self._job.source, spec, self.runtime)
            flops += generation.flops
            work.device_memory = max(work.device_memory, generation.memory_bytes)
        between = flops * min(1, UNACCELERATED_WIDTH / self._model.hidden)
        return replace(work, flops=flops - between, float32_flops=in_float32 + between).estimate(self.runtime)

    def _passes(self) -> tuple[float, float]:
        """The flops in the runtime's dtype, and those in float32."""
        settings, spec, converted = self._settings, self.text.spec, self._job.converted
        length = (spec if settings.data else self.text.default_spec or spec).length
        forward = self._size.flops(spec.tokens, spec.length, with_head=False)
        passes = FIT_COST if settings.changes_weights else 0 if settings.only_summarises else CHECKING_COST
        flops = forward * (passes + TUNING_COST * tuning_cost(length) if self._distils else passes)
        shapes = (shape for shape in converted.shapes if shape.convertible)
        flops += spec.tokens * sum(TRANSFORMS[type(shape)].extra_flops(converted, shape) for shape in shapes)
        if self._searches:
            search = SearchSpec.of(self._model, settings)
            flops += SEARCH_COST * sum(self._size.flops(each, each) for each in search.lengths)
            if self.text.has_room_to_write:
                flops += SAMPLING_COST * self._size.flops(search.passages * READING_TOKENS)
        observed = min(1, OBSERVED_SEQUENCES * length / spec.tokens)
        return flops, forward * (SOLVING_COST + OBSERVING_COST * observed) if settings.changes_weights else 0

    def _transfers(self, resident: int) -> int:
        """When that many bytes of activations, and then of weights, stay on the device."""
        spilled = max(0, 1 - resident / self._activations) * STREAM_COPIES * self._stream * self._model.layers
        reads = 1 + SEARCH_ROUNDS if self._searches else 1
        moved = reads * self._output + 2 * self._size.head * self._itemsize + self._new_bytes + spilled
        if self._distils:
            absent = self._output - max(0, resident - self._activations)
            steps = self.text.spec.tokens // STEP_TOKENS
            moved += (
                (1 if self._settings.data else 2) * self._output + 2 * self._new_bytes + 2 * absent * steps
            )
        return int(moved)

    def _working_set(self) -> int:
        """Two copies of a block, the MLP's normal equations and their factor, and a batch in flight."""
        spec, width = self.text.spec, self._model.mlp_width
        batch = max(BATCH_TOKENS, spec.long_length)
        solving = 4 * width * (2 * width + 3 * self._model.hidden + 4 * batch)
        solving += self._size.pair_bytes * (self.text.default_spec or spec).long_length ** 2
        block = (
            self._size.in_blocks // self._model.layers * (self._itemsize + 2 * self.runtime.dtype.itemsize)
        )
        return max(block + solving, self._size.head * (4 + self._itemsize))
