"""The sequences that an evaluation runs, and the spans of them that it scores."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from surgery.inference.quality import TokenScores

Role = Literal["text", "fact", "copy", "reading"]


class Group(NamedTuple):
    """What a span counts towards."""

    role: Role
    name: str  # a kind of text, or a way of asking for a fact
    length: int = 0  # of a probe's sequence


@dataclass(frozen=True)
class Scored:
    tokens: Tensor
    spans: list[tuple[Group, range]]  # the tokens whose predictions count

    @classmethod
    def text(cls, name: str, tokens: Tensor, start: int = 1) -> "Scored":
        return cls(tokens, [(Group("text", name), range(start, len(tokens)))])

    @property
    def places(self) -> Tensor:
        return torch.tensor([place for _, span in self.spans for place in span], dtype=torch.long)


Spans = dict[Group, list[TokenScores]]


def targets_of(sequences: list[Scored]) -> Tensor:
    return torch.cat([each.tokens[each.places] for each in sequences])


def by_group(sequences: list[Scored], scores: TokenScores) -> Spans:
    """`scores` may stop after any sequence."""
    found, start = defaultdict(list), 0
    for group, span in (pair for each in sequences for pair in each.spans):
        if span and start < len(scores.loss):
            found[group].append(scores[start : (start := start + len(span))])
    return dict(found)
