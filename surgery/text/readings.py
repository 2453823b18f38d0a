"""What the source writes for a search: passages, its own questions and answers on them, and long replies."""

import itertools
import random
import re
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.data.encoding import Encoder
from surgery.inference.decoding import advance, shared_heads_read_once
from surgery.inference.reserved_cache import reserved_cache
from surgery.inference.stored import stored
from surgery.provenance.inputs import inputs_of
from surgery.text.forced_tokens import ForcedTokens
from surgery.text.generated import draw_tokens
from surgery.text.prompts import ARTICLE_LEADS, LONG_PROMPTS, READING_EXAMPLE

STORED_FORMAT = 2  # part of the cache key. Raise it when the same seed would write other text
PASSAGE_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS, QUESTIONS = 128, 20, 8, 3
READING_TOKENS = PASSAGE_TOKENS + QUESTIONS * (QUESTION_TOKENS + ANSWER_TOKENS + 8)
TEMPERATURE = 0.7

Script = Generator[int, int, None]  # yields each token to feed, and is sent the one that was drawn after it


@dataclass(frozen=True)
class Reading:
    passage: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer


class _Row:
    """One sequence of a batch."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._special = encoder, set(encoder.tokenizer.all_special_ids)
        self.parts: list[list[int]] = []
        self._drawn, self._in_lines = 0, True

    def forced(self, tokens: list[int]) -> Script:
        for token in tokens:
            self._drawn = yield token

    def part(self, start: list[int], most: int, ending: str, least: int = 1) -> Script:
        """After `start`, the model writes until a token matches `ending`, or until it stops."""
        yield from self.forced(start)
        self.parts.append(tokens := list(start))
        while len(tokens) < most and self._drawn not in self._special:
            if self._in_lines and "\n" in self._encoder.tokenizer.decode(self._drawn):
                return
            tokens.append(self._drawn)
            self._drawn = yield self._drawn
            if len(tokens) >= least and re.search(ending, self._encoder.tokenizer.decode(tokens[-1])):
                return

    def reading(self, start: list[int]) -> Script:
        yield from self.part(start, PASSAGE_TOKENS, r"\.", 3 * PASSAGE_TOKENS // 4)
        for _ in range(QUESTIONS):
            yield from self.forced(self._encoder.ids("\nQ:"))
            yield from self.part([], QUESTION_TOKENS, r"\?")
            yield from self.forced(self._encoder.ids("\nA:"))
            yield from self.part([], ANSWER_TOKENS, "(?!)")

    def reply(self, prompt: list[int], most: int, ends: set[int]) -> Script:
        self._special, self._in_lines = ends, False  # the tags of its thoughts may be special too
        yield from self.part(prompt, most, "(?!)")


def write_readings(
    source: Source,
    encoder: Encoder,
    given: list[list[int]],
    more: int,
    replies: list[int],
    seed: int,
    runtime: Runtime,
) -> tuple[list[Reading], list[list[int]]]:
    """On the `given` passages and `more` of its own. A chat model also writes `replies` of those lengths."""
    turns, draw = ForcedTokens.read(source, encoder), random.Random(seed)
    opening = [token for token in [encoder.bos] if token is not None]
    leads = itertools.cycle(draw.sample(ARTICLE_LEADS, len(ARTICLE_LEADS)))
    starts = given + [encoder.ids(next(leads)) for _ in range(more)]
    prompts = [
        (turns.before_first_question + encoder.ids(prompt) + turns.before_answer, most)
        for prompt, most in zip(itertools.cycle(LONG_PROMPTS), replies if turns.before_answer else [])
    ]
    prompts = [(prompt, most) for prompt, most in prompts if len(prompt) < most]

    def write() -> list[Tensor]:
        rows = [_Row(encoder) for _ in (*starts, *prompts)]
        readers = [row.reading(start) for row, start in zip(rows, starts, strict=False)]
        repliers = [
            row.reply(*each, turns.turn_ends) for row, each in zip(rows[len(starts) :], prompts, strict=True)
        ]
        model, generator = load_model(source, runtime, spread=True), torch.Generator().manual_seed(seed)
        run = partial(_run, model, turns.vocabulary, generator)
        if readers:
            run(
                readers,
                opening + encoder.ids(READING_EXAMPLE),
                READING_TOKENS,
                "Writing passages and questions",
            )
        if repliers:
            run(repliers, [], max(replies), "Writing long replies")
        return [torch.tensor(part, dtype=torch.long) for row in rows for part in row.parts]

    if not starts and not prompts:
        return [], []
    causes = STORED_FORMAT, inputs_of(source, {}), starts, prompts, READING_EXAMPLE, seed, runtime.label
    parts = (each.tolist() for each in stored("text", causes, write))
    readings, text = [], encoder.tokenizer.decode
    for _ in starts:
        passage, asked = next(parts), [(next(parts), next(parts)) for _ in range(QUESTIONS)]
        # An answer that is not in the passage, or that is in its question, needs no reading.
        found = ((text(answer).strip(" .").lower(), question, answer) for question, answer in asked)
        kept = {
            said: pair
            for said, *pair in found
            if said in text(passage).lower() and said not in text(pair[0]).lower()
        }
        readings.append(Reading(passage, [(question, answer) for question, answer in kept.values()]))
    return readings, list(parts)


@shared_heads_read_once()
def _run(
    model: PreTrainedModel,
    vocabulary: int,
    generator: torch.Generator,
    going: list[Script],
    shared: list[int],
    steps: int,
    description: str,
) -> None:
    """Every script follows the `shared` tokens."""
    tokens, cache = list(map(next, going)), reserved_cache(model.config, len(shared) + steps)
    if shared:
        advance(model, torch.tensor([shared]), cache)
        cache.reorder_cache(torch.zeros(len(going), dtype=torch.long, device=model.device))
    for _ in track(range(steps), description):
        logits, cache = advance(model, torch.tensor(tokens)[:, None], cache)
        drawn = draw_tokens(logits[:, :vocabulary] / TEMPERATURE, generator)
        if not (fed := {row: each for row, each in enumerate(map(_sent, going, drawn)) if each is not None}):
            return
        if len(fed) <= 3 * len(going) // 4:  # dropping rows copies the cache
            cache.reorder_cache(torch.tensor(list(fed), device=model.device))
            going, fed = [going[row] for row in fed], dict(enumerate(fed.values()))
        tokens = [fed.get(row, 0) for row in range(len(going))]


def _sent(script: Script, drawn: int) -> int | None:
    try:
        return script.send(drawn)
    except StopIteration:
        return None
