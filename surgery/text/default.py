"""The default text to learn from: a model's own samples, and long documents with questions on them."""

import itertools
import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.encoding import Encoder
from surgery.data.haystack import Needle
from surgery.data.marked import GENERATED, KINDS, Marked, Positions
from surgery.data.shipped import TEXT_KINDS
from surgery.inference.decoding import greedy, stop_tokens
from surgery.inference.stored import stored
from surgery.provenance.inputs import inputs_of
from surgery.results.evaluation import CHAT, LONG_CONTEXT
from surgery.text.documents import Documents
from surgery.text.forced_tokens import ForcedTokens, is_article
from surgery.text.generated import MOST_SAMPLES_AT_ONCE, generate_sequences
from surgery.text.prompts import READING_TASKS
from surgery.text.spec import FEWEST_WITH_DOCUMENTS, GENERATED_SHARE, HELD_OUT_SHARE, TextSpec

LONG_SHARE = 3 / 8
SECTION_TOKENS, READING_TOKENS, SECTIONS_A_SEQUENCE = 192, 64, 4


def default_text(
    source: Source, encoder: Encoder, spec: TextSpec, runtime: Runtime, deadline: float = math.inf
) -> tuple[list[Marked], list[Marked]]:
    """Sequences to learn from, with their sorts interleaved, and some of each sort to hold out."""
    rows = torch.zeros(0, spec.length, dtype=torch.long)
    if spec.generates:
        rows = generate_sequences(source, encoder, spec.samples, runtime, deadline, prompted=True)
        if rows.numel() < spec.samples.tokens:  # the deadline came first
            spec = replace(spec, tokens=int(rows.numel() / GENERATED_SHARE))
    rows, articles = rows[~_articles(rows)], rows[_articles(rows)].flatten()
    own = [Marked.of(row, CHAT if encoder.tokenizer.chat_template else GENERATED) for row in rows]
    fewest_held = 2 if len(own) > FEWEST_WITH_DOCUMENTS else 1
    held = min(len(own) // 2, max(fewest_held, round(HELD_OUT_SHARE * len(own))))
    documents = Documents(encoder, spec.tokens, spec.seed, rows[held:].flatten(), articles)

    longs = (
        max(2, round(LONG_SHARE * spec.tokens / spec.long_length)) if spec.long_length > spec.length else 0
    )
    shorts = max(2, (spec.tokens - rows.numel() - longs * spec.long_length) // spec.length)
    held_shorts, readers = min(len(TEXT_KINDS), shorts // 2), (longs // 3 if spec.generates else 0)

    shorts += (spec.long_length - spec.held_out_length) // spec.length
    document = partial(_document, documents, spec)

    held_out = [document(TEXT_KINDS[0], spec.held_out_length, []) for _ in range(min(1, longs))]
    held_out += [document(name, spec.length, [], skips=False) for name in TEXT_KINDS[::-1][:held_shorts]]
    held_out += own[:held]
    # The shipped texts are few, so the source's articles fill every other document.
    in_turn = [each for name in TEXT_KINDS for each in (name, GENERATED)]
    names = itertools.cycle(in_turn if len(articles) else TEXT_KINDS)
    each = min(SECTIONS_A_SEQUENCE, spec.long_length // (4 * (SECTION_TOKENS + READING_TOKENS)))
    readings = _readings(source, documents, readers * each, runtime)
    sorts = [
        [
            document(next(names), spec.long_length, readings[each * place : each * (place + 1)])
            for place in range(longs - 1)
        ],
        [document(next(names), spec.length, []) for _ in range(shorts - held_shorts)],
        own[held:],
    ]
    return interleaved(sorts), held_out


def sampled_text(source: Source, encoder: Encoder, spec: TextSpec, runtime: Runtime) -> list[Marked]:
    """The default text's short sequences, without the shipped texts, so that each seed's are all new."""
    rows = generate_sequences(source, encoder, spec, runtime, prompted=True)
    documents = Documents(encoder, spec.tokens, spec.seed, articles=rows[_articles(rows)].flatten())
    return [
        _document(documents, spec, GENERATED, spec.length, [])
        if is_article(place)
        else Marked.of(row, GENERATED)
        for place, row in enumerate(rows)
    ]


def interleaved(sorts: list[list[Marked]]) -> list[Marked]:
    """By their starts, so that the first few, which statistics read, have every sort."""
    placed = [(place / len(sort), marked) for sort in sorts for place, marked in enumerate(sort)]
    return [marked for _, marked in sorted(placed, key=lambda pair: pair[0])]


def _articles(rows: Tensor) -> Tensor:
    return torch.tensor(list(map(is_article, range(len(rows)))), dtype=torch.bool)


def _document(
    documents: Documents, spec: TextSpec, name: str, length: int, needles: list[Needle], skips: bool = True
) -> Marked:
    needles = needles + documents.facts(length - 2 * sum(map(len, needles)))
    marked = documents.haystack(name, length, needles, length // 8)
    if length > spec.length:
        later = marked.kinds[length // 2 :]
        later[later == marked.kinds[0]] = KINDS.index(LONG_CONTEXT)
    # The questions come after a gap, so that every answer lies far back.
    asking = int((marked.kinds < 0).int().argmax())
    span = spec.context if length > spec.length else documents.draw.randint(spec.context // 2, spec.context)
    places = documents.draw.randint(2, max(2, asking)), max(2, asking)
    gaps = Positions.skipping(length, places, span, documents.draw).gaps
    return replace(marked, gaps=gaps if skips and spec.skips and asking else ())


def _readings(source: Source, documents: Documents, count: int, runtime: Runtime) -> list[Needle]:
    """Sections, each with a task and the model's answer. It answers with only that section before it."""
    if not count:
        return []
    encoder, tasks = documents.encoder, itertools.cycle(READING_TASKS)
    turns = ForcedTokens.read(source, encoder)
    sections, questions = [], []
    for place, name in zip(range(count), itertools.cycle(TEXT_KINDS)):
        key = f"{place + 1}{documents.draw.choice('ABCDEF')}"
        heading, task = encoder.ids(f"\n\n## Section {key}\n\n"), next(tasks).format(key=key)
        sections.append(heading + documents.take(name, SECTION_TOKENS).tolist() + encoder.ids("\n\n"))
        questions.append(encoder.ids(f"\n\n{task}") + (turns.before_answer or encoder.ids("\n\n")))
    opening = turns.before_first_question or [token for token in [encoder.bos] if token is not None]
    prompts = [opening + section + question for section, question in zip(sections, questions, strict=True)]

    def answer() -> list[Tensor]:
        model = load_model(source, runtime, spread=True)
        stops, size = stop_tokens(model, encoder.tokenizer), MOST_SAMPLES_AT_ONCE // 4
        batches = (
            greedy(model, prompts[at : at + size], READING_TOKENS, stops, "Answering")
            for at in range(0, count, size)
        )
        return [
            torch.tensor([token for token in reply if token not in stops], dtype=torch.long)
            for batch in batches
            for reply in batch
        ]

    answers = stored("answers", (inputs_of(source, {}), prompts, READING_TOKENS, runtime.label), answer)
    return [
        Needle(
            CHAT if turns.before_answer else GENERATED,
            [section],
            question,
            reply.tolist(),
            turns.before_question,
        )
        for section, question, reply in zip(sections, questions, answers, strict=True)
    ]
