"""Generate calibration text with the source model, and cache it."""

import hashlib
import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.checkpoint.loading import count_parameters, load_model
from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.common.progress import say, track
from surgery.common.runtime import Runtime, memory_advice
from surgery.common.units import format_bytes
from surgery.data.encoding import Encoder
from surgery.errors import SurgeryError
from surgery.inference.decoding import advance
from surgery.inference.reserved_cache import reserved_cache
from surgery.inference.stored import cache_folder, store
from surgery.settings.convert import ConvertSettings
from surgery.text.forced_tokens import ForcedTokens, Sample
from surgery.text.prompts import ARTICLE_LEADS, PROMPTS
from surgery.text.spec import text_shape

# Part of the cache key. Raise it when the same seed would write other text.
FORMAT_VERSION = 1
SAMPLE_LENGTH = 256
MOST_SAMPLES_AT_ONCE = 128
LEAST_CACHE_BYTES = 2**30
QUOTE_EVERY, SHORTEST_QUOTE, LONGEST_QUOTE = 64, 4, 20


@dataclass(frozen=True)
class GenerationPlan:
    """The batch depends on the model and not on free memory, so that a seed always gives the same text."""

    samples: int
    length: int
    batch: int
    memory_bytes: int
    shares_prefix: bool  # whether conversations run the chat template's opening only once

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        settings: ConvertSettings,
        runtime: Runtime,
        text_format: int = TEXT_FORMAT,
    ) -> "GenerationPlan":
        count, sequence = text_shape(architecture, settings)
        pieces = math.ceil(sequence / SAMPLE_LENGTH)
        samples, length = count * pieces, math.ceil(sequence / pieces)
        weights = sum(count_parameters(architecture)) * DTYPE_BYTES[runtime.dtype_name]
        # The reserved cache keeps every token, even past a sliding window.
        cache = length * architecture.cache_bytes(1, runtime.dtype_name)
        batch = max(1, min(samples, MOST_SAMPLES_AT_ONCE, max(LEAST_CACHE_BYTES, weights // 2) // cache))
        if text_format > 1:
            # A step reads all the weights, so a last batch of a few samples would cost as much as a full one.
            batch = math.ceil(samples / round(samples / batch))
        return cls(samples, length, batch, weights + batch * cache, text_format > 1)


def generate_sequences(
    source: Source,
    encoder: Encoder,
    settings: ConvertSettings,
    runtime: Runtime,
    deadline: float = math.inf,
    text_format: int = TEXT_FORMAT,
    prompted: bool = False,
) -> Tensor:
    """Stops early at `deadline`, by `time.perf_counter`, once it has two sequences."""
    count, length = text_shape(source.architecture, settings)
    work = GenerationPlan.of(source.architecture, settings, runtime, text_format)
    tokenizer = encoder.tokenizer
    stops = (
        source.stop_tokens() - {tokenizer.eos_token_id}
        if tokenizer.chat_template and text_format > 1
        else set()
    )
    reading = source.tokenizer_digest if text_format > 1 else ""
    prompts = (PROMPTS + ARTICLE_LEADS) * prompted
    cached = partial(
        _cache_path,
        source,
        f"{tokenizer.chat_template}{sorted(stops) or ''}{prompts or ''}{reading}",
        settings,
    )
    if not source.download_bytes() and (path := cached()).is_file():
        with suppress(SafetensorError):
            sequences = load_tensors(path)["windows"]
            say(f"Reusing the text in {path}.")
            return sequences
    require_room(source, work, runtime)
    path, forced = cached(), ForcedTokens.read(source, encoder, stops)
    if prompted:
        leads = [encoder.ids(f"\n{lead}") for lead in ARTICLE_LEADS]
        forced = replace(forced, prompts=list(map(encoder.ids, PROMPTS)), article_leads=leads)
    pieces = work.samples // count
    with memory_advice(
        "Generating text needs the whole model. Give --data, and one layer at a time is enough."
    ):
        written = _write_samples(
            load_model(source, runtime, spread=True), forced, work, settings.seed, deadline, pieces
        )
    whole = len(written[0]) // pieces
    sequences, templated = (by_sample[: whole * pieces].view(whole, -1)[:, :length] for by_sample in written)
    sequences = with_quotes(sequences, templated, settings.seed)
    if whole == count:
        store({"windows": sequences}, path)
    return sequences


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


def require_room(source: Source, work: GenerationPlan, runtime: Runtime) -> None:
    if work.memory_bytes > (free := runtime.free_memory_of_all()):
        raise SurgeryError(
            f"With no --data, {source.name} generates its own text, which needs the whole model: "
            f"{format_bytes(work.memory_bytes)}, where {runtime.device} has {format_bytes(free)} free. "
            "Give --data, and one layer at a time is enough."
        )


def _cache_path(source: Source, chat_format: str, settings: ConvertSettings) -> Path:
    model = hashlib.sha256(f"{source.digest}{chat_format}".encode()).hexdigest()[:24]
    count, length = text_shape(source.architecture, settings)
    name = f"v{FORMAT_VERSION}-{model}-seed{settings.seed}-{count}x{length}.safetensors"
    return cache_folder() / "text" / name


def _write_samples(
    model: PreTrainedModel,
    forced: ForcedTokens,
    work: GenerationPlan,
    seed: int,
    deadline: float,
    pieces: int,
) -> tuple[Tensor, Tensor]:
    """The tokens, and which of them the chat template put there: both [samples, length]."""
    generator = torch.Generator().manual_seed(seed)
    samples = forced.samples(work.samples, generator, pieces)
    written = torch.zeros(work.samples, work.length, dtype=torch.long)
    shared = len(forced.before_first_question) * work.shares_prefix
    steps = [
        (start, position) for start in range(0, work.samples, work.batch) for position in range(work.length)
    ]
    for start, position in track(steps, f"Generating {written.numel():,} tokens to learn from"):
        rows = slice(start, start + work.batch)
        if position == 0:
            if start >= 2 * pieces and time.perf_counter() > deadline:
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


def draw_tokens(logits: Tensor, generator: torch.Generator) -> list[int]:
    """One uniform number a row. torch.multinomial draws one for every token of the vocabulary."""
    cumulative = logits.float().softmax(dim=-1).cumsum(dim=-1)
    if not cumulative[:, -1].isfinite().all():
        raise SurgeryError(
            "The source gives non-finite logits. Try --dtype float32, or --data to find the layer."
        )
    points = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].tolist()
