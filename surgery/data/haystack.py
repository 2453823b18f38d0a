"""Plant statements throughout a long text, and ask for them at its end."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surgery.data.encoding import Encoder


@dataclass(frozen=True)
class Needle:
    task: str
    statements: list[list[int]]  # each is planted at a depth of its own, in this order
    question: list[int]
    answer: list[int]
    ending: list[int] = field(default_factory=list)  # follows the answer

    @classmethod
    def of(cls, encoder: Encoder, task: str, statements: list[str], question: str, answer: str) -> "Needle":
        """Each statement is a line. The answer's tokens are those that it adds to the question."""
        asked, whole = encoder.ids(f"\n{question}"), encoder.ids(f"\n{question} {answer}")
        planted = [encoder.ids(f"\n{statement}\n") for statement in statements]
        return cls(task, planted, whole[: len(asked)], whole[len(asked) :], encoder.ids(f"{answer}.")[-1:])

    def __len__(self) -> int:
        return sum(map(len, (*self.statements, self.question, self.answer, self.ending)))


@dataclass(frozen=True)
class Haystack:
    tokens: Tensor
    tail: range  # the last of the text before the first question
    answers: list[tuple[Needle, range]]

    @classmethod
    def of(
        cls,
        text: Tensor,
        needles: list[Needle],
        length: int,
        tail: int,
        bos: int | None,
        draw: random.Random,
        front: float = 1,
    ) -> "Haystack":
        """It has `length` tokens, filled from the end of `text`. Statements lie in its `front` share."""
        room = length - sum(map(len, needles))
        filler = text[torch.arange(len(text) - room, len(text)) % len(text)].tolist()
        filler[0] = filler[0] if bos is None else bos
        tail = min(tail, room // 2)

        # Statements are evenly spaced, in a random order that keeps each needle's own.
        owners = [index for index, needle in enumerate(needles) for _ in needle.statements]
        unplanted = [iter(needle.statements) for needle in needles]
        planted = sum(len(statement) for needle in needles for statement in needle.statements)
        tokens, used, among = [], 0, max(1, min(room - tail, int(front * length) - planted))
        for slot, owner in enumerate(draw.sample(owners, len(owners))):
            place = 1 + (among - 1) * (2 * slot + 1) // (2 * len(owners))
            tokens += filler[used:place] + next(unplanted[owner])
            used = place
        tokens += filler[used:]

        last, answers = range(len(tokens) - tail, len(tokens)), []
        for needle in draw.sample(needles, len(needles)):
            tokens += needle.question
            answers.append((needle, range(len(tokens), len(tokens) + len(needle.answer))))
            tokens += needle.answer + needle.ending
        return cls(torch.tensor(tokens), last, answers)
