"""The documents of a search: running text with facts to copy, and passages with questions on them."""

import itertools
from functools import partial

import torch
from torch import Tensor

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.encoding import Encoder
from surgery.data.marked import DATA, GENERATED, KINDS, RECALL, Marked
from surgery.provenance.inputs import inputs_of
from surgery.results.evaluation import CHAT
from surgery.text.batches import Batch
from surgery.text.documents import Documents
from surgery.text.forced_tokens import ForcedTokens
from surgery.text.habits import Habits
from surgery.text.prompts import LONG_PROMPTS
from surgery.text.readings import (
    PASSAGE_TOKENS,
    READING_TOKENS,
    Author,
    Reading,
    gap_question,
    write_readings,
)
from surgery.text.spec import SearchSpec

FACTS, MOST_QUESTIONS, LONGEST_REPLY = 20, 2, 512
# What precedes a question and its answer.
QUESTION_FORMS = ("\n\nQ:", "\nA:"), ("\n\n*", "\n  ->"), ("\n\nQuiz.", "\nSolution.")
KINDS_IN_TURN = "prose", "code", "technical"


def searched_text(
    source: Source, encoder: Encoder, spec: SearchSpec, data: Tensor | None, runtime: Runtime, writes: bool
) -> list[Batch]:
    """One document for each step, and last one to hold out. `data` takes the place of all but code."""
    documents = Documents(encoder, sum(spec.lengths), spec.seed + 1)
    used = 0

    def take(name: str, count: int) -> tuple[str, Tensor]:
        nonlocal used
        if data is None or name == "code" or used + count > len(data):
            return name, documents.take(name, count)
        used += count
        return DATA, data[used - count : used]

    def running(name: str, length: int, reply: list[int]) -> Marked:
        facts = documents.facts(length - len(reply), FACTS)
        name, filler = take(name, length - len(reply) - sum(map(len, facts)))
        if name not in (DATA, "code"):
            plain = filler.tolist()
            filler = torch.tensor(Habits(encoder, plain, documents.draw).applied(plain) + plain)[: len(plain)]
        marked = documents.haystack(name, length - len(reply), facts, length // 8, filler)
        opening = Marked.of(torch.tensor(reply, dtype=torch.long), CHAT)
        return Marked(torch.cat([opening.tokens, marked.tokens]), torch.cat([opening.kinds, marked.kinds]))

    held_out = running("prose", spec.lengths[-1], [])
    count = spec.passages if writes and min(spec.lengths) >= 2 * READING_TOKENS else 0
    given = [take(name, PASSAGE_TOKENS)[1].tolist() for name in ("prose", "technical") * (count // 8)]
    texts = spec.lengths[: -1 : 2 if count else 1]
    lengths = [min(LONGEST_REPLY, length // 4) for length in texts[1:]] if count else []
    turns = ForcedTokens.read(source, encoder)
    asked = (turns.before_first_question + encoder.ids(each) + turns.before_answer for each in LONG_PROMPTS)
    prompts = [
        pair
        for pair in zip(itertools.cycle(asked), lengths)
        if turns.before_answer and len(pair[0]) < pair[1]
    ]
    load = partial(load_model, source, runtime, spread=True)
    author = Author(load, inputs_of(source, {}), runtime, encoder, turns.turn_ends)
    readings, replies = write_readings(author, given, count - len(given), prompts, spec.seed)

    names, openings = itertools.cycle(KINDS_IN_TURN), itertools.chain([[]], replies, itertools.repeat([]))
    marked = [
        _quiz(documents, readings, length)
        if readings and step % 2
        else running(next(names), length, next(openings))
        for step, length in enumerate(spec.lengths[:-1])
    ]
    return [*(Batch.of(each, "fit") for each in marked), Batch.of(held_out, "held_out")]


def _quiz(documents: Documents, readings: list[Reading], length: int) -> Marked:
    """Passages one after another, and then questions on them."""
    encoder, draw = documents.encoder, documents.draw
    (asking, answering), gap = map(encoder.ids, draw.choice(QUESTION_FORMS)), encoder.ids("\n\n")
    tokens, asked, room = list[int](), list[tuple[list[int], list[int]]](), length - 1
    readings = draw.sample(readings, len(readings))
    habits = Habits(encoder, [token for each in readings for token in each.passage], draw)
    for reading in readings:
        passage = habits.applied(reading.passage)
        pairs = draw.sample(reading.questions, min(MOST_QUESTIONS, len(reading.questions)))
        pairs = [(habits.applied(question), habits.applied(answer)) for question, answer in pairs]
        pairs = pairs or gap_question(encoder, passage, draw)
        pairs = [(asking + question + answering, answer) for question, answer in pairs]
        if (size := len(passage + gap) + sum(len(part) for pair in pairs for part in pair)) <= room:
            tokens, asked, room = tokens + passage + gap, asked + pairs, room - size
    tokens = documents.take("prose", room + 1).tolist() + tokens
    kinds = [KINDS.index(GENERATED)] * len(tokens)
    for question, answer in draw.sample(asked, len(asked)):
        tokens += question + answer
        kinds += [-1] * len(question) + [KINDS.index(RECALL)] * len(answer)
    return Marked(encoder.with_bos(torch.tensor([tokens]))[0], torch.tensor(kinds))
