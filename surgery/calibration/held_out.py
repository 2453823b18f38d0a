"""Score a conversion on held-out text: in all, by kind of text, and on recall."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surgery.data.marked import KINDS, RECALL
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, TokenScores, mean, perplexity, token_scores
from surgery.text.batches import Batch

KL_TOLERANCE = 1.15  # the factor by which tuning may raise the KL on one kind of text


def by_kind(batches: list[Batch], values: list[Tensor]) -> dict[str, float]:
    """The mean of each batch's [sequences, places] `values`, by the kind of token that a place predicts."""
    found = defaultdict(list)
    for batch, each in zip(batches, values, strict=True):
        if batch.kinds is not None:
            predicted = batch.kinds[:, 1:]
            for place in predicted[predicted >= 0].unique().tolist():
                found[place].append(each[:, : predicted.shape[1]][predicted == place])
    return {KINDS[place]: mean(torch.cat(found[place])) for place in sorted(found)}


def spares_every_kind(before: dict[str, float], after: dict[str, float], tolerance: float) -> bool:
    """A kind whose error is far below the worst may lose more, up to a share of that worst."""
    slack = (tolerance - 1) * max(before.values(), default=0) / 4
    return all(after[name] <= tolerance * error + slack for name, error in before.items())


def whole_answers(right: Tensor, is_answer: Tensor) -> Tensor:
    """For each run of `is_answer`, whether all its tokens are `right`."""
    runs, lengths = is_answer.unique_consecutive(return_counts=True)
    return torch.tensor(
        [bool(part.all()) for part, run in zip(right.split(lengths.tolist()), runs, strict=True) if run]
    )


@dataclass(frozen=True)
class HeldOutScores:
    ours: TokenScores
    theirs: TokenScores
    batches: list[Batch]

    @classmethod
    def of(
        cls, batches: list[Batch], ours: list[Tensor], theirs: list[Tensor], head: Head
    ) -> "HeldOutScores":
        """From each batch's states, after the final norm."""
        models = [
            FinalStates(name, [each[:, :-1].flatten(0, 1) for each in states], head)
            for name, states in (("The source model", theirs), ("The converted model", ours))
        ]
        source, converted = token_scores(
            torch.cat([batch.tokens[:, 1:].flatten() for batch in batches]), models
        )
        return cls(converted, source, batches)

    @property
    def weighted_kl(self) -> float:
        weights = torch.cat([batch.weights[:, :-1].flatten() for batch in self.batches])
        return mean(self.ours.kl * weights) / mean(weights)

    @property
    def kl_by_kind(self) -> dict[str, float]:
        return by_kind(self.batches, self._kl_by_batch)

    def improves_on(self, other: "HeldOutScores") -> bool:
        return self.weighted_kl < other.weighted_kl and spares_every_kind(
            other.kl_by_kind, self.kl_by_kind, KL_TOLERANCE
        )

    def figures(self) -> dict[str, Any]:
        """Those of a Calibration."""
        marks = (torch.zeros_like(b.tokens) if b.kinds is None else b.kinds for b in self.batches)
        is_answer = torch.cat([each[:, 1:].flatten() == KINDS.index(RECALL) for each in marks])
        ours, theirs = (whole_answers(each.right, is_answer) for each in (self.ours, self.theirs))
        return {
            "kl": mean(self.ours.kl),
            "worst_window_kl": max(mean(row) for batch in self._kl_by_batch for row in batch),
            "perplexity": perplexity(mean(self.ours.loss)),
            "source_perplexity": perplexity(mean(self.theirs.loss)),
            "kl_by_kind": self.kl_by_kind,
            "facts": len(ours),
            "recalled": int(ours.sum()),
            "source_recalled": int(theirs.sum()),
        }

    @property
    def _kl_by_batch(self) -> list[Tensor]:
        parts = self.ours.kl.split([batch.tokens[:, 1:].numel() for batch in self.batches])
        return [part.view(len(batch.tokens), -1) for part, batch in zip(parts, self.batches, strict=True)]
