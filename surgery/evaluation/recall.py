"""Recall probes: many facts spread through a long text, in the spirit of RULER (Hsieh et al., 2024)."""

import random
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from surgery.data.encoding import Encoder
from surgery.data.haystack import Haystack, Needle
from surgery.evaluation.spans import Group, Scored, Spans
from surgery.inference.quality import TokenScores, mean
from surgery.results.evaluation import LONG_CONTEXT, Recall

FACTS = 64
LOOKUP, DISTRACTOR, TWO_STEP, COPY = "lookup", "distractor", "two-step", "copy"
TASKS = LOOKUP, DISTRACTOR, LOOKUP, TWO_STEP
# Facts and questions take at most this share of a sequence, unless it holds only one.
SPARSE, DENSE = 0.3, 0.6
# The share of a full context that holds dense facts. Spread through it, many would lie near their questions,
# and a model that is blind to the rest would answer those the better for it.
FAR_BACK = 0.4
SHORTEST, TAIL = 16, 512
COPIES, LONGEST_COPY, COPY_CUE = 4, 32, 2  # the first tokens of the repeat only say what to copy
KEYS = """
apple basket bridge butter camel candle carpet castle cherry circus cloud copper coral cotton desert
dragon eagle engine feather forest garden ginger guitar hammer helmet honey island jacket jungle ladder
lemon lizard magnet meadow mirror monkey needle ocean olive orange parrot pencil pepper piano pillow
planet pocket rabbit ribbon river rocket salmon shadow silver spider summer temple tiger tomato tunnel
turtle velvet wagon winter
"""
OWNERS = """
Anna Boris Carla David Elena Felix Grace Hugo Irene James Karen Louis Maria Nathan Olga Peter
"""


def _fact(encoder: Encoder, index: int, key: str, draw: random.Random) -> Needle:
    task, (code, other) = TASKS[index % len(TASKS)], map(str, draw.sample(range(10_000, 100_000), 2))
    question = f"Locker {key} opens with"
    statements = [f"{question} {code}."]
    if task == DISTRACTOR:  # the same key, on either side
        statements.insert(draw.randrange(2), f"Gate {key} opens with {other}.")
    if task == TWO_STEP:
        owner = OWNERS.split()[index // len(TASKS)]
        statements.append(f"{owner} rents locker {key}.")
        question = f"The locker that {owner} rents opens with"
    return Needle.of(encoder, task, statements, question, code)


def probe_sequences(
    encoder: Encoder,
    text: Tensor,
    length: int,
    density: float,
    ends_context: bool,
    seed: int = 0,
    front: float = 1,
) -> list[Scored]:
    """Enough sequences to hold every fact.

    `text` is the filler. With `ends_context`, its end is scored too. Statements lie in the `front` share.
    """
    draw, words = random.Random(length + 2**32 * seed), text.unique().tolist()
    text = shifted(text, seed)
    facts = [_fact(encoder, index, key, draw) for index, key in enumerate(draw.sample(KEYS.split(), FACTS))]
    needles = facts if max(map(len, facts)) < length - 2 else []
    for place in range(COPIES):
        run = draw.choices(words, k=min(LONGEST_COPY, length // 4))
        needles.insert(place * len(needles) // COPIES, Needle(COPY, [run], run[:COPY_CUE], run[COPY_CUE:]))

    def parts(count: int) -> list[list[Needle]]:
        ends = [len(needles) * part // count for part in range(count + 1)]
        return [needles[start:end] for start, end in pairwise(ends)]

    fitting = next(
        split
        for split in map(parts, range(1, len(needles) + 1))
        if all(len(part) == 1 or sum(map(len, part)) <= density * length for part in split)
    )
    sequences = []
    for place, part in enumerate(fitting):
        stack = Haystack.of(
            text.roll(place * len(text) // len(fitting)), part, length, TAIL, encoder.bos, draw, front
        )
        spans = [(Group("text", LONG_CONTEXT), stack.tail)] if ends_context else []
        spans += [
            (Group("copy" if n.task == COPY else "fact", n.task, length), span) for n, span in stack.answers
        ]
        sequences.append(Scored(stack.tokens, spans))
    return sequences


def shifted(text: Tensor, seed: int) -> Tensor:
    """By multiples of the golden ratio, which spread any number of seeds evenly over it."""
    return text.roll(int(seed * 0.618 % 1 * len(text)))


def long_text(encoder: Encoder, text: Tensor, length: int, seed: int = 0) -> Scored:
    """The end of a full context, without facts."""
    stack = Haystack.of(shifted(text, seed), [], length, TAIL, encoder.bos, random.Random(length))
    return Scored.text(LONG_CONTEXT, stack.tokens, stack.tail.start)


@dataclass(frozen=True)
class Answers:
    """One model's, at one length."""

    tasks: list[str]
    whole: Tensor  # [facts]: whether every token of the answer is the likeliest
    log_probability: Tensor  # [facts]
    copied: Tensor  # [tokens]

    @classmethod
    def of(cls, spans: Spans, length: int) -> "Answers":
        probes = {group: found for group, found in spans.items() if group.length == length}
        facts = [
            (group.name, each) for group, found in probes.items() if group.role == "fact" for each in found
        ]
        return cls(
            [task for task, _ in facts],
            torch.tensor([float(each.right.all()) for _, each in facts]),
            torch.tensor([-each.loss.sum().item() for _, each in facts]),
            TokenScores.join(probes[Group("copy", COPY, length)]).right.float(),
        )

    def summary(self, length: int) -> Recall:
        if not self.tasks:
            return Recall(length, None, mean(self.copied))
        by_task = {task: mean(self.whole[torch.tensor([t == task for t in self.tasks])]) for task in TASKS}
        return Recall(
            length, mean(self.whole), mean(self.copied), len(self.tasks), by_task, mean(self.log_probability)
        )


def recall_of(spans: Spans) -> list[Recall]:
    return [
        Answers.of(spans, length).summary(length)
        for length in sorted({g.length for g in spans if g.role == "copy"})
    ]
