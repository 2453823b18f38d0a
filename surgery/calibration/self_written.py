"""Calibration text that the source samples from itself, kept for reuse."""

import hashlib
import math
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from surgery.architecture import DTYPE_BYTES, Architecture
from surgery.calibration.activations import load_tensors
from surgery.calibration.reserved_cache import reserved_cache
from surgery.checkpoint.loading import count_parameters, load_model
from surgery.checkpoint.output import sync
from surgery.checkpoint.source import Source
from surgery.checkpoint.writer import save_tensors
from surgery.errors import SurgeryError, first_line
from surgery.evaluation.serving import advance
from surgery.planning import text_shape
from surgery.progress import say, track
from surgery.recipe import ConvertSettings
from surgery.runtime import Runtime, memory_advice
from surgery.units import format_bytes

# Part of the cache key. Raise it when the same seed would write other text.
FORMAT_VERSION = 1
SAMPLE_LENGTH = 256
MOST_SAMPLES_AT_ONCE = 128
LEAST_CACHE_BYTES = 2**30
# One in this many of a chat model's samples is a plain document, since its prompts quote those too.
PLAIN_EVERY = 4
LONGEST_QUESTION = 40


@dataclass(frozen=True)
class Workload:
    """The batch follows from the model alone, not from free memory, so that a seed always writes the same."""

    samples: int
    length: int
    batch: int
    memory_bytes: int

    @classmethod
    def of(cls, architecture: Architecture, settings: ConvertSettings, runtime: Runtime) -> "Workload":
        count, window = text_shape(architecture, settings)
        pieces = math.ceil(window / SAMPLE_LENGTH)
        samples, length = count * pieces, math.ceil(window / pieces)
        weights = sum(count_parameters(architecture)) * DTYPE_BYTES[runtime.dtype_name]
        cache = length * architecture.cache_bytes(1, runtime.dtype_name)
        batch = max(1, min(samples, MOST_SAMPLES_AT_ONCE, max(LEAST_CACHE_BYTES, weights // 2) // cache))
        return cls(samples, length, batch, weights + batch * cache)


def self_written_windows(
    source: Source, tokenizer: PreTrainedTokenizerBase, settings: ConvertSettings, runtime: Runtime
) -> Tensor:
    count, length = text_shape(source.architecture, settings)
    work = Workload.of(source.architecture, settings, runtime)
    if not source.download_bytes() and (path := _cache_path(source, tokenizer, settings)).is_file():
        with suppress(SafetensorError):
            windows = load_tensors(path)["windows"]
            say(f"Reusing the text in {path}.")
            return windows
    require_room(source, work, runtime)
    path, script = _cache_path(source, tokenizer, settings), _Script.read(source, tokenizer)
    with memory_advice("Writing text needs the whole model. Give --data, and one layer at a time is enough."):
        samples = _write_samples(load_model(source, runtime), script, work, settings.seed)
    windows = samples.view(count, -1)[:, :length].contiguous()
    _keep(windows, path)
    return windows


def require_room(source: Source, work: Workload, runtime: Runtime) -> None:
    if work.memory_bytes > (free := runtime.free_memory()):
        raise SurgeryError(
            f"With no --data, {source.name} writes its own text, which needs the whole model: "
            f"{format_bytes(work.memory_bytes)}, where {runtime.device} has {format_bytes(free)} free. "
            "Give --data, and one layer at a time is enough."
        )


def _cache_path(source: Source, tokenizer: PreTrainedTokenizerBase, settings: ConvertSettings) -> Path:
    root = os.environ.get("SURGERY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "surgery")
    model = hashlib.sha256(f"{source.digest}{tokenizer.chat_template}".encode()).hexdigest()[:24]
    count, length = text_shape(source.architecture, settings)
    name = f"v{FORMAT_VERSION}-{model}-seed{settings.seed}-{count}x{length}.safetensors"
    return Path(root).expanduser() / "text" / name


def _keep(windows: Tensor, path: Path) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors({"windows": windows}, draft)
        sync(draft)
        draft.replace(path)
    except OSError as error:
        say(f"Warning: the text could not be kept for reuse ({error}). Set SURGERY_CACHE to another folder.")


@dataclass(frozen=True)
class _Script:
    """The tokens that are put in the model's mouth. Without a chat template, the three lists are empty."""

    starters: Tensor
    turn_ends: set[int]
    before_first_question: list[int]
    before_answer: list[int]
    before_question: list[int]

    @classmethod
    def read(cls, source: Source, tokenizer: PreTrainedTokenizerBase) -> "_Script":
        added = set(tokenizer.added_tokens_decoder)
        starters = torch.tensor([token for token in range(len(tokenizer)) if token not in added])
        if not tokenizer.chat_template:
            return cls(starters, set(), [], [], [])
        turns = [{"role": role, "content": "@turn@"} for role in ("user", "assistant", "user")]
        try:
            # A fixed date, or templates that print today's would make a seed's text change daily.
            rendered = tokenizer.apply_chat_template(turns, tokenize=False, date_string="01 Jan 2025")
            *joints, _ = re.split("@turn@", rendered)
            first, answer, question = (tokenizer(text, add_special_tokens=False).input_ids for text in joints)
        except Exception as error:  # a template is a program, and raises what it likes
            raise SurgeryError(
                f"The chat template of {source.name} cannot render a conversation ({first_line(error)}). "
                "Give --data."
            ) from error
        return cls(
            starters,
            {tokenizer.eos_token_id, *added.intersection(answer[:1] + question[:1])},
            first,
            answer,
            question,
        )


class _Sample:
    """Starts from a random token: from BOS alone, a model writes much the same thing every time.

    In a conversation the model writes the user's turns too, as in Magpie (Xu et al., 2024).
    """

    def __init__(self, script: _Script, starter: int, conversation: bool) -> None:
        self._script, self._conversation = script, conversation
        self._forced = deque([*script.before_first_question * conversation, starter])
        self._asking, self._turn_length = True, 0

    def next_token(self, sampled: int) -> int:
        if self._conversation and not self._forced:
            self._turn_length += 1
            if sampled in self._script.turn_ends or (self._asking and self._turn_length > LONGEST_QUESTION):
                self._forced += self._script.before_answer if self._asking else self._script.before_question
                self._asking, self._turn_length = not self._asking, 0
        return self._forced.popleft() if self._forced else sampled


def _write_samples(model: PreTrainedModel, script: _Script, work: Workload, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starters = script.starters[torch.randint(len(script.starters), (work.samples,), generator=generator)]
    samples = [
        _Sample(script, starter, bool(script.before_answer and index % PLAIN_EVERY))
        for index, starter in enumerate(starters.tolist())
    ]
    written = torch.zeros(work.samples, work.length, dtype=torch.long)
    steps = [
        (start, position) for start in range(0, work.samples, work.batch) for position in range(work.length)
    ]
    for start, position in track(steps, f"Writing {written.numel():,} tokens to calibrate on"):
        rows = slice(start, start + work.batch)
        if position == 0:
            cache = reserved_cache(model.config.num_hidden_layers, work.length)
            sampled = [0] * len(samples[rows])
        else:
            logits, cache = advance(model, written[rows, position - 1 : position], cache)
            sampled = draw_tokens(logits, generator)
        written[rows, position] = torch.tensor(list(map(_Sample.next_token, samples[rows], sampled)))
    return written


def draw_tokens(logits: Tensor, generator: torch.Generator) -> list[int]:
    """One uniform number a row. torch.multinomial draws one for every token of the vocabulary."""
    cumulative = logits.float().softmax(dim=-1).cumsum(dim=-1)
    if not cumulative[:, -1].isfinite().all():
        raise SurgeryError(
            "The source gives non-finite logits. Try --dtype float32, or --data to find the layer."
        )
    points = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].tolist()
