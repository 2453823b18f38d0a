"""The default text to learn from: a model's own samples, and long documents with questions on them."""

import itertools
import math
from dataclasses import dataclass, replace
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
from surgery.results.evaluation import CHAT, LONG_CONTEXT
from surgery.settings.convert import ConvertSettings
from surgery.text.documents import Documents
from surgery.text.forced_tokens import ForcedTokens, is_article
from surgery.text.generated import MOST_SAMPLES_AT_ONCE, generate_sequences
from surgery.text.prompts import READING_TASKS
from surgery.text.spec import LONGEST_LENGTH

SHORTEST_LENGTH, FEWEST_SEQUENCES = 256, 12  # below either, there is room only for the model's own samples
DEFAULT_LENGTH = 1024
GENERATED_SHARE, LONG_SHARE = 9 / 16, 3 / 8  # the articles among the first fill documents
HELD_OUT_SHARE = 1 / 16
SECTION_TOKENS, READING_TOKENS, SECTIONS_A_SEQUENCE = 192, 64, 4


@dataclass(frozen=True)
class TextPlan:
    tokens: int
    length: int  # of all but the long sequences
    context: int
    skips: bool  # whether positions may skip ahead
    generates: bool
    seed: int

    @property
    def has_room(self) -> bool:
        return self.length >= SHORTEST_LENGTH and self.tokens >= FEWEST_SEQUENCES * self.length

    @property
    def long_length(self) -> int:
        return max(1, min(self.context, LONGEST_LENGTH, self.tokens // 4) // self.length) * self.length

    @property
    def held_out_length(self) -> int:
        """Of the long document that is held out. Where it can skip ahead, it leaves its tokens to the fit."""
        share = max(2, int(HELD_OUT_SHARE * self.tokens) // self.length) * self.length
        return min(share, self.long_length) if self.skips else self.long_length

    @property
    def generated_tokens(self) -> int:
        return round(GENERATED_SHARE * self.tokens / self.length) * self.length * self.generates

    @property
    def generation_settings(self) -> ConvertSettings:
        return ConvertSettings.build(
            {"tokens": self.generated_tokens, "seq_len": self.length, "seed": self.seed}
        )


def default_text(
    source: Source, encoder: Encoder, plan: TextPlan, runtime: Runtime, deadline: float = math.inf
) -> tuple[list[Marked], list[Marked]]:
    """Sequences to learn from, with their sorts interleaved, and some of each sort to hold out."""
    rows = torch.zeros(0, plan.length, dtype=torch.long)
    if plan.generates:
        rows = encoder.with_bos(
            generate_sequences(source, encoder, plan.generation_settings, runtime, deadline, prompted=True)
        )
        if rows.numel() < plan.generated_tokens:  # the deadline came first
            plan = replace(plan, tokens=int(rows.numel() / GENERATED_SHARE))
    rows, articles = rows[~_articles(rows)], rows[_articles(rows)].flatten()
    own = [Marked.of(row, CHAT if encoder.tokenizer.chat_template else GENERATED) for row in rows]
    held = min(len(own) // 2, max(1 + (len(own) > FEWEST_SEQUENCES), round(HELD_OUT_SHARE * len(own))))
    documents = Documents(encoder, plan.tokens, plan.seed, rows[held:].flatten(), articles)

    longs = (
        max(2, round(LONG_SHARE * plan.tokens / plan.long_length)) if plan.long_length > plan.length else 0
    )
    shorts = max(2, (plan.tokens - rows.numel() - longs * plan.long_length) // plan.length)
    held_shorts, readers = min(len(TEXT_KINDS), shorts // 2), (longs // 3 if plan.generates else 0)

    shorts += (plan.long_length - plan.held_out_length) // plan.length
    document = partial(_document, documents, plan)

    held_out = [document(TEXT_KINDS[0], plan.held_out_length, []) for _ in range(min(1, longs))]
    held_out += [document(name, plan.length, [], skips=False) for name in TEXT_KINDS[::-1][:held_shorts]]
    held_out += own[:held]
    # The shipped texts are few, so the source's articles fill every other document.
    names = itertools.cycle(
        [each for name in TEXT_KINDS for each in (name, *[GENERATED] * bool(len(articles)))]
    )
    each = min(SECTIONS_A_SEQUENCE, plan.long_length // (4 * (SECTION_TOKENS + READING_TOKENS)))
    readings = _readings(source, documents, readers * each, runtime)
    sorts = [
        [
            document(next(names), plan.long_length, readings[each * place : each * (place + 1)])
            for place in range(longs - 1)
        ],
        [document(next(names), plan.length, []) for _ in range(shorts - held_shorts)],
        own[held:],
    ]
    # By their starts, so that the first few, which statistics read, have every sort.
    placed = [(place / len(sort), marked) for sort in sorts for place, marked in enumerate(sort)]
    return [marked for _, marked in sorted(placed, key=lambda pair: pair[0])], held_out


def sampled_text(source: Source, encoder: Encoder, plan: TextPlan, runtime: Runtime) -> list[Marked]:
    """The default text's short sequences, without the shipped texts, so that each seed's are all new."""
    settings = plan.generation_settings.override(tokens=plan.tokens)
    rows = encoder.with_bos(generate_sequences(source, encoder, settings, runtime, prompted=True))
    documents = Documents(encoder, plan.tokens, plan.seed, articles=rows[_articles(rows)].flatten())
    return [
        _document(documents, plan, GENERATED, plan.length, [])
        if is_article(place)
        else Marked.of(row, GENERATED)
        for place, row in enumerate(rows)
    ]


def _articles(rows: Tensor) -> Tensor:
    return torch.tensor(list(map(is_article, range(len(rows)))), dtype=torch.bool)


def _document(
    documents: Documents, plan: TextPlan, name: str, length: int, needles: list[Needle], skips: bool = True
) -> Marked:
    needles = needles + documents.facts(length - 2 * sum(map(len, needles)))
    marked = documents.haystack(name, length, needles, length // 8)
    if length > plan.length:
        later = marked.kinds[length // 2 :]
        later[later == marked.kinds[0]] = KINDS.index(LONG_CONTEXT)
    # The questions come after a gap, so that every answer lies far back.
    asking = int((marked.kinds < 0).int().argmax())
    span = plan.context if length > plan.length else documents.draw.randint(plan.context // 2, plan.context)
    places = documents.draw.randint(2, max(2, asking)), max(2, asking)
    gaps = Positions.skipping(length, places, span, documents.draw).gaps
    return replace(marked, gaps=gaps if skips and plan.skips and asking else ())


def _readings(source: Source, documents: Documents, count: int, runtime: Runtime) -> list[Needle]:
    """Sections, each with a task and the model's answer. It answers with only that section before it."""
    if not count:
        return []
    encoder, tasks = documents.encoder, itertools.cycle(READING_TASKS)
    turns = ForcedTokens.read(source, encoder, set())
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

    answers = stored("answers", (source.digest, prompts, READING_TOKENS), answer)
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
