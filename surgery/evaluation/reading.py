"""Questions about real text that lies far back in a full context. They are model-labelled."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery.data.encoding import Encoder
from surgery.evaluation.recall import TAIL, shifted
from surgery.evaluation.spans import Group, Scored
from surgery.results.evaluation import LONG_CONTEXT
from surgery.text.readings import PASSAGE_TOKENS, Author, gap_question, write_readings

SHORTEST_READING = 1024  # of a context that has room
ASKED_SHARE, MOST_WRITTEN = 1 / 4, 8  # of a context; and the passages of each that the baseline asks about


@dataclass(frozen=True)
class ReadingProbe:
    text: Tensor
    context: int
    seeds: Sequence[int]  # one for each sequence
    is_written: bool  # whether the baseline writes questions, beside those that blank out a name or a number

    def sequences(self, encoder: Encoder, author: Author) -> list[Scored]:
        room = int((1 - ASKED_SHARE) * self.context)
        texts = [shifted(self.text, seed)[torch.arange(room) % len(self.text)] for seed in self.seeds]
        passages = [[each.tolist() for each in text[: 3 * room // 4].split(PASSAGE_TOKENS)] for text in texts]
        chosen = [each[:: -(-len(each) // MOST_WRITTEN)] if self.is_written else [] for each in passages]
        written = iter(
            write_readings(author, [each for own in chosen for each in own], 0, [], self.seeds[0])[0]
        )
        sequences = []
        for seed, text, own, asked in zip(self.seeds, texts, passages, chosen, strict=True):
            draw, pairs = random.Random(seed), [pair for _ in asked for pair in next(written).questions]
            gaps = (
                pair
                for passage in 2 * draw.sample(own, len(own))
                for pair in gap_question(encoder, passage, draw)
            )
            sequences.append(self._quiz(encoder, text, [*pairs, *gaps], draw))
        return sequences

    def _quiz(
        self, encoder: Encoder, text: Tensor, pairs: list[tuple[list[int], list[int]]], draw: random.Random
    ) -> Scored:
        """As many questions as fit, and no answer twice, since the first would give the second away."""
        asking, answering = encoder.ids("\n\nQuestion:"), encoder.ids("\nAnswer:")
        kept, room = dict[tuple[int, ...], list[int]](), self.context - len(text)
        for question, answer in pairs:
            if tuple(answer) not in kept and (size := len(asking + question + answering + answer)) <= room:
                kept[tuple(answer)], room = asking + question + answering, room - size
        tokens = encoder.with_bos(torch.cat([self.text[torch.arange(room) % len(self.text)], text])[None])[
            0
        ].tolist()
        spans = [(Group("text", LONG_CONTEXT), range(len(tokens) - min(TAIL, len(tokens) // 4), len(tokens)))]
        for said, question in draw.sample(list(kept.items()), len(kept)):
            tokens += [*question, *said]
            spans.append((Group("reading", "questions"), range(len(tokens) - len(said), len(tokens))))
        return Scored(torch.tensor(tokens), spans)
