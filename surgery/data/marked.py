"""Sequences whose tokens are marked by kind, and whose positions may skip ahead."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from surgery.data.shipped import TEXT_KINDS
from surgery.results.evaluation import CHAT, LONG_CONTEXT

DATA, GENERATED, RECALL = "data", "generated", "recall"
KINDS = DATA, GENERATED, CHAT, *TEXT_KINDS, LONG_CONTEXT, RECALL
# How much a prediction counts beside a plain one: of a fact, and of a run last seen this far back.
RECALL_WEIGHT, REPEAT_WEIGHT = 8.0, 3.0
FAR_BACK, REPEAT_RUN = 256, 3

Role = Literal["fit", "prefix", "held_out"]


@dataclass(frozen=True)
class Positions:
    """Skipping positions gives long distances in a short sequence, as in PoSE (Zhu et al., 2023)."""

    length: int
    gaps: tuple[tuple[int, int], ...] = ()  # a token's place, and the positions skipped before it

    @property
    def ids(self) -> Tensor:
        ids = torch.arange(self.length)
        for place, skipped in self.gaps:
            ids[place:] += skipped
        return ids

    @property
    def span(self) -> int:
        return self.length + sum(skipped for _, skipped in self.gaps)

    def first(self, count: int) -> "Positions":
        return Positions(min(count, self.length), tuple(gap for gap in self.gaps if gap[0] < count))

    def last(self, count: int) -> "Positions":
        if (dropped := self.length - count) <= 0:
            return self
        return Positions(
            count, ((0, dropped), *((max(0, place - dropped), size) for place, size in self.gaps))
        )

    @classmethod
    def skipping(cls, length: int, places: Sequence[int], span: int, draw: random.Random) -> "Positions":
        """`span` positions in all, with the spare ones divided at random among `places`."""
        cuts = [0, *sorted(draw.randint(0, max(0, span - length)) for _ in places[1:]), max(0, span - length)]
        gaps = zip(places, (high - low for low, high in itertools.pairwise(cuts)), strict=True)
        return cls(length, tuple(gap for gap in gaps if gap[1]))


@dataclass(frozen=True)
class Marked:
    tokens: Tensor  # [length]
    kinds: Tensor  # [length]: each token's place in KINDS
    gaps: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, tokens: Tensor, name: str) -> "Marked":
        return cls(tokens, torch.full_like(tokens, KINDS.index(name)))


def distant_repeats(tokens: Tensor) -> Tensor:
    """For [sequences, length]: whether each token ends a run that was last seen far back."""
    found = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, sequence in zip(found, tokens.tolist(), strict=True):
        seen: dict[tuple[int, ...], int] = {}
        places = []
        for end in range(REPEAT_RUN, len(sequence) + 1):
            run = tuple(sequence[end - REPEAT_RUN : end])
            if end - seen.get(run, end) > FAR_BACK:
                places.append(end - 1)
            seen[run] = end
        row[places] = True
    return found


def prediction_weights(tokens: Tensor, kinds: Tensor | None = None) -> Tensor:
    """[sequences, length]: how much the prediction made at each place counts.

    The few tokens that need a distant one would be lost in a plain mean (Fu et al., 2024).
    """
    weights = torch.where(distant_repeats(tokens), REPEAT_WEIGHT, 1.0)
    if kinds is not None:
        weights[kinds == KINDS.index(RECALL)] = RECALL_WEIGHT
    return weights.roll(-1, dims=1)
