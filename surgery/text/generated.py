"""Generate calibration text with the source model, and cache it."""

import math
import random
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.checkpoint.files import TOKENIZER_CONFIG
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.json_yaml import read_json
from surgery.common.progress import track
from surgery.common.runtime import Runtime, memory_advice
from surgery.common.units import format_bytes
from surgery.data.encoding import Encoder
from surgery.errors import SurgeryError
from surgery.inference.costs import ModelSize
from surgery.inference.decoding import advance, draw_tokens, shared_heads_read_once
from surgery.inference.reserved_cache import reserved_cache
from surgery.inference.stored import stored
from surgery.provenance.inputs import inputs_of
from surgery.text.forced_tokens import ForcedTokens, Sample
from surgery.text.prompts import ARTICLE_LEADS, PROMPTS
from surgery.text.spec import TextSpec

# Part of the cache key. Raise it when the same seed would write other text.
STORED_FORMAT = 2
GIVE_DATA = "Give --data, and one layer at a time is enough."
SAMPLE_LENGTH = 256
THOUGHT = re.compile(r"think>|\[THINK\]|<\|channel\|>analysis")  # in a reasoning model's chat template
MOST_SAMPLES_AT_ONCE = 128
LEAST_CACHE_BYTES = 2**30
SAMPLING_COST = 2  # in forward passes over the same tokens. Measured on CPUs
QUOTE_EVERY, SHORTEST_QUOTE, LONGEST_QUOTE = 64, 4, 20


@dataclass(frozen=True)
class Generation:
    """The batch depends on the model and not on free memory, so that a seed always gives the same text."""

    samples: int
    length: int
    pieces: int  # the samples that make one sequence
    batch: int
    memory_bytes: int
    flops: float

    @classmethod
    def of(cls, source: Source, spec: TextSpec, runtime: Runtime) -> "Generation":
        """Refuses a model that does not fit."""
        work = cls.planned(source, spec, runtime)
        if (memory := work.memory_bytes) > (free := runtime.free_memory_of_all()):
            raise SurgeryError(
                f"With no --data, {source.name} generates its own text, which needs the whole model: "
                f"{format_bytes(memory)}, where {runtime.device} has {format_bytes(free)} free. {GIVE_DATA}"
            )
        return work

    @classmethod
    def planned(cls, source: Source, spec: TextSpec, runtime: Runtime) -> "Generation":
        """A model that thinks needs a whole sequence to get to its answer."""
        pieces = 1 if _thinks(source) else math.ceil(spec.length / SAMPLE_LENGTH)
        samples, length = spec.count * pieces, math.ceil(spec.length / pieces)
        size = ModelSize.of(source.architecture)
        weights = size.parameters * runtime.dtype.itemsize
        # The reserved cache keeps every token, even past a sliding window.
        cache = length * source.architecture.cache_bytes(1, runtime.dtype_name)
        batch = max(1, min(samples, MOST_SAMPLES_AT_ONCE, max(LEAST_CACHE_BYTES, weights // 2) // cache))
        # A step reads all the weights, so a last batch of a few samples would cost as much as a full one.
        batch = math.ceil(samples / round(samples / batch))
        return cls(
            samples,
            length,
            pieces,
            batch,
            weights + batch * cache,
            SAMPLING_COST * size.flops(samples * length),
        )


def _thinks(source: Source) -> bool:
    """By its files, since a dry run may have no tokenizer."""

    def template(path: Path) -> str:
        if path.name == TOKENIZER_CONFIG:
            return str(read_json(path).get("chat_template"))
        return path.read_text("utf-8") if path.stem == "chat_template" else ""

    return any(THOUGHT.search(template(path)) for path in source.side_files())


@memory_advice(f"Generating text needs the whole model. {GIVE_DATA}")
def generate_sequences(
    source: Source,
    encoder: Encoder,
    spec: TextSpec,
    runtime: Runtime,
    deadline: float = math.inf,
    prompted: bool = False,
) -> Tensor:
    """[count, length]. It stops early at `deadline`, by `time.perf_counter`, once it has two sequences."""

    def generate() -> list[Tensor]:
        work, forced = Generation.of(source, spec, runtime), ForcedTokens.read(source, encoder)
        if prompted:
            leads = [encoder.ids(f"\n{lead}") for lead in ARTICLE_LEADS]
            forced = replace(forced, prompts=list(map(encoder.ids, PROMPTS)), article_leads=leads)
        written = _write_samples(load_model(source, runtime, spread=True), forced, work, spec.seed, deadline)
        count = len(written[0]) // work.pieces
        sequences, templated = (each[: count * work.pieces].view(count, -1) for each in written)
        return [with_quotes(sequences[:, : spec.length], templated[:, : spec.length], spec.seed)]

    if source.download_bytes():  # which hashing it would start
        Generation.of(source, spec, runtime)
    asked = spec.count, spec.length, spec.seed, PROMPTS + ARTICLE_LEADS if prompted else None
    causes = STORED_FORMAT, inputs_of(source, {}), asked, runtime.label
    return encoder.with_bos(stored("text", causes, generate, lambda made: len(made[0]) == spec.count)[0])


def with_quotes(sequences: Tensor, protected: Tensor, seed: int) -> Tensor:
    """Overwrite short spans with earlier ones of the sequence, unless either holds a `protected` token.

    Real text repeats names and phrases from far back. Short samples do not, so the heads that copy would
    look unimportant to the fit.
    """
    draw, sequences = random.Random(seed), sequences.clone(memory_format=torch.contiguous_format)
    for sequence, fixed in zip(sequences, protected, strict=True):
        for end in range(2 * QUOTE_EVERY, len(sequence) + 1, QUOTE_EVERY):
            length = draw.randint(SHORTEST_QUOTE, LONGEST_QUOTE)
            start = draw.randint(end - QUOTE_EVERY, end - length)
            origin = draw.randint(0, start - length)
            quote, quoted = slice(start, start + length), slice(origin, origin + length)
            if not (fixed[quote] | fixed[quoted]).any():
                sequence[quote] = sequence[quoted]
    return sequences


@shared_heads_read_once()
def _write_samples(
    model: PreTrainedModel, forced: ForcedTokens, work: Generation, seed: int, deadline: float
) -> tuple[Tensor, Tensor]:
    """The tokens, and which of them the chat template put there: both [samples, length]."""
    generator = torch.Generator().manual_seed(seed)
    samples = forced.samples(work.samples, generator, work.pieces)
    written = torch.zeros(work.samples, work.length, dtype=torch.long)
    shared = len(forced.before_first_question)
    steps = [
        (start, position) for start in range(0, work.samples, work.batch) for position in range(work.length)
    ]
    for start, position in track(steps, f"Generating {written.numel():,} tokens to learn from"):
        rows = slice(start, start + work.batch)
        if position == 0:
            if start >= 2 * work.pieces and time.perf_counter() > deadline:
                written, samples = written[:start], samples[:start]
                break
            cache = reserved_cache(model.config, work.length)
            sampled = [0] * len(samples[rows])
            distinct, copies = _distinct_openings(samples[rows])
        else:
            tokens = written[rows, position - 1 : position]
            logits, cache = advance(model, tokens[distinct] if position <= shared else tokens, cache)
            if position <= shared:
                logits = logits[copies.to(logits.device)]
            if position == shared:
                cache.reorder_cache(copies.to(model.device))
            sampled = draw_tokens(logits[:, : forced.vocabulary], generator)
        written[rows, position] = torch.tensor(list(map(Sample.next_token, samples[rows], sampled)))
    return written, torch.tensor([sample.templated for sample in samples])


def _distinct_openings(samples: list[Sample]) -> tuple[Tensor, Tensor]:
    """The rows that differ while conversations are in their opening, and which of those each row copies."""
    first = next((row for row, sample in enumerate(samples) if sample.conversation), 0)
    rows = torch.tensor([first if sample.conversation else row for row, sample in enumerate(samples)])
    return rows.unique(return_inverse=True)
