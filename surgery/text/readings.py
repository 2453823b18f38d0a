"""What the source writes: passages, its own questions and answers on them, and long replies."""

import itertools
import random
import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.data.encoding import Encoder
from surgery.inference.decoding import advance, draw_tokens, shared_heads_read_once
from surgery.inference.reserved_cache import reserved_cache
from surgery.inference.stored import stored
from surgery.text.prompts import ARTICLE_LEADS, READING_EXAMPLE

STORED_FORMAT = 2  # part of the cache key. Raise it when the same seed would write other text
PASSAGE_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS, QUESTIONS = 128, 20, 8, 3
READING_TOKENS = PASSAGE_TOKENS + QUESTIONS * (QUESTION_TOKENS + ANSWER_TOKENS + 8)
TEMPERATURE = 0.7
ASKED_FOR = r"(?<= )(?:[A-Z]\w+(?: [A-Z]\w+)*|\d[\d,.]*\d|[a-z]{9,})"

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


@dataclass(frozen=True)
class Author:
    load: Callable[[], PreTrainedModel]
    identity: Any  # of its weights and tokenizer
    runtime: Runtime
    encoder: Encoder
    turn_ends: Collection[int] = ()


def write_readings(
    author: Author, given: list[list[int]], more: int, prompts: list[tuple[list[int], int]], seed: int
) -> tuple[list[Reading], list[list[int]]]:
    """On the `given` passages and `more` of its own. Each of `prompts` gets a reply, up to that length."""
    encoder, draw = author.encoder, random.Random(seed)
    example = [token for token in [encoder.bos] if token is not None] + encoder.ids(READING_EXAMPLE)
    leads = itertools.cycle(draw.sample(ARTICLE_LEADS, len(ARTICLE_LEADS)))
    starts = given + [encoder.ids(next(leads)) for _ in range(more)]

    def write() -> list[Tensor]:
        readers, repliers = [_Row(encoder) for _ in starts], [_Row(encoder) for _ in prompts]
        run = partial(_run, author.load(), encoder.vocabulary, torch.Generator().manual_seed(seed))
        if readers:
            run(
                list(map(_Row.reading, readers, starts)),
                example,
                READING_TOKENS,
                "Writing questions on passages",
            )
        if scripts := [
            row.reply(*each, set(author.turn_ends)) for row, each in zip(repliers, prompts, strict=True)
        ]:
            run(scripts, [], max(most for _, most in prompts), "Writing long replies")
        return [torch.tensor(part, dtype=torch.long) for row in (*readers, *repliers) for part in row.parts]

    if not starts and not prompts:
        return [], []
    causes = STORED_FORMAT, author.identity, starts, prompts, READING_EXAMPLE, seed, author.runtime.label
    parts = (each.tolist() for each in stored("text", causes, write))
    readings = [
        _grounded(encoder, next(parts), [(next(parts), next(parts)) for _ in range(QUESTIONS)])
        for _ in starts
    ]
    return readings, list(parts)


def _grounded(encoder: Encoder, passage: list[int], asked: list[tuple[list[int], list[int]]]) -> Reading:
    """An answer that is not in the passage, or that is in its question, needs no reading."""

    def words(tokens: list[int]) -> str:
        return str(encoder.tokenizer.decode(tokens)).strip(" .").lower()

    kept = (
        each for each in asked if words(each[1]) in words(passage) and words(each[1]) not in words(each[0])
    )
    return Reading(passage, list({words(answer): (question, answer) for question, answer in kept}.values()))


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


def gap_question(
    encoder: Encoder, passage: list[int], draw: random.Random
) -> list[tuple[list[int], list[int]]]:
    """A small model asks little that its passage answers. This asks for a name, a number or a long word."""
    sentences = re.split(r"(?<=[.?!])\s+|\n", str(encoder.tokenizer.decode(passage)))
    found = [
        each for sentence in sentences for each in re.finditer(ASKED_FOR, sentence) if sentence.count(" ") > 5
    ]
    if not found:
        return []
    span = draw.choice(found)
    before, after = (
        span.string[: span.start()].split()[-9:],
        span.string[span.end() :].rstrip(".").split()[:7],
    )
    return [(encoder.ids(f" {' '.join([*before, 'what', *after])}?"), encoder.ids(f" {span[0]}"))]
