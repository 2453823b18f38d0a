"""Long documents to learn from, with facts planted in them and asked for at their end."""

import itertools
import random
import re
import string

import torch
from torch import Tensor

from surgery.data.encoding import CHARACTERS_A_TOKEN, Encoder
from surgery.data.haystack import Haystack, Needle
from surgery.data.marked import GENERATED, KINDS, RECALL, Marked
from surgery.data.shipped import TEXT_KINDS, shipped_texts

FACT_SHARE, MOST_FACTS = 0.3, 32  # of a sequence's tokens
LONGEST_COPY = 16
# A statement, and the question that its value completes. None is worded as the evaluation's are.
FACT_FORMS = (
    ("Order {key} was billed to account {value}.", "Order {key} was billed to account"),
    ("The ticket about {key} has the reference {value}.", "The ticket about {key} has the reference"),
    ("{key}_limit = {value}", "assert {key}_limit =="),
    ('"{key}_id": {value},', '"{key}_id":'),
    ("Sample {key} weighs {value} grams.", "How many grams does sample {key} weigh? Sample {key} weighs"),
    ("Remember that the password of {key} is {value}.", "The password of {key} is"),
    ("| {key} | {value} |", "| {key} |"),
    ("Project {key} is filed under {value}.", "Project {key} is filed under"),
)


class Documents:
    """Hands out each kind's text in order, so that no two sequences share any until it runs out."""

    def __init__(
        self,
        encoder: Encoder,
        wanted: int,
        seed: int,
        spare: Tensor | None = None,
        articles: Tensor | None = None,
    ) -> None:
        """`articles` are the text of the kind GENERATED, and `spare` is used when every kind has run out."""
        self.encoder, self.draw, self._spare = encoder, random.Random(seed), spare
        self._texts = shipped_texts("calibration")
        self._wanted = wanted
        self._words = sorted(set(re.findall(r" ([a-z]{5,9}) ", " ".join(self._texts["prose"]))))
        self._left: dict[str, list[Tensor]] = {GENERATED: [] if articles is None else [articles]}

    def take(self, name: str, count: int) -> Tensor:
        """From the longest of that kind's documents, then from the others, then from other kinds."""
        parts: list[Tensor] = []
        for each in (name, GENERATED, *TEXT_KINDS):
            documents = self._documents(each)
            for place in sorted(range(len(documents)), key=lambda n: -len(documents[n])):
                missing = count - sum(map(len, parts))
                parts.append(documents[place][:missing])
                documents[place] = documents[place][missing:]
        if missing := count - sum(map(len, parts)):
            if self._spare is None or not len(self._spare):
                self._left = {GENERATED: []}
                return torch.cat([*parts, self.take(name, missing)])
            start = self.draw.randrange(len(self._spare))
            parts.append(self._spare[torch.arange(start, start + missing) % len(self._spare)])
        return torch.cat(parts)

    def facts(self, length: int, most: int = MOST_FACTS) -> list[Needle]:
        """As many as their share of `length` holds, in two forms, so that each has others like it."""
        forms, needles = self.draw.sample(FACT_FORMS, 2), []
        for key in self.draw.sample(self._words, most):
            (statement, question), value = self.draw.choice(forms), self._value()
            statement, question = statement.format(key=key, value=value), question.format(key=key)
            needles.append(Needle.of(self.encoder, RECALL, [statement], question, value))
        sizes = itertools.accumulate(map(len, needles))
        return [needle for needle, size in zip(needles, sizes, strict=True) if size <= FACT_SHARE * length]

    def haystack(
        self, name: str, length: int, needles: list[Needle], tail: int, filler: Tensor | None = None
    ) -> Marked:
        """If no needle is given, a random run is repeated instead."""
        if filler is None:
            filler = self.take(name, length - sum(map(len, needles)))
        if not needles and length >= 8:
            run = self.draw.choices(filler.tolist(), k=min(LONGEST_COPY, length // 4))
            needles = [Needle(RECALL, [run], run[:1], run[1:])]
        stack = Haystack.of(filler, needles, length, tail, self.encoder.bos, self.draw)
        marked = Marked.of(stack.tokens, name)
        marked.kinds[stack.tail.stop :] = -1  # questions are scored as no kind
        for needle, span in stack.answers:
            marked.kinds[span.start : span.stop] = KINDS.index(needle.task)
        return marked

    def _documents(self, name: str) -> list[Tensor]:
        if name not in self._left:
            texts = (text[: CHARACTERS_A_TOKEN * self._wanted] for text in self._texts[name])
            self._left[name] = [torch.tensor(self.encoder.ids(text)) for text in texts]
        return self._left[name]

    def _value(self) -> str:
        draw = self.draw
        return draw.choice(
            [
                str(draw.randrange(10**3, 10**4)),
                str(draw.randrange(10**4, 10**6)),
                str(draw.randrange(10**4, 10**7)),
                "".join(draw.choices(string.ascii_uppercase + string.digits, k=6)),
                "-".join(draw.sample(self._words, 2)),
            ]
        )
