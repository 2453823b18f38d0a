"""Perplexity, KL and top-1 agreement, without ever holding a whole sequence's logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery.common.progress import track
from surgery.errors import SurgeryError
from surgery.inference.head import Head

LOGITS_PER_CHUNK = 2**24


@dataclass(frozen=True)
class FinalStates:
    """All that scoring needs of a model, which can then be freed."""

    name: str
    hidden: Sequence[Tensor]  # after the final norm; [tokens, hidden] for each sequence
    head: Head

    def log_probabilities(self, sequence: int, positions: slice) -> Tensor:
        return self.head.log_probabilities(self.hidden[sequence][positions])


@dataclass(frozen=True)
class Quality:
    perplexity: float
    baseline_perplexity: float | None = None
    kl: float | None = None  # KL(baseline || model), in nats a token
    worst_window_kl: float | None = None
    top1_agreement: float | None = None


@torch.no_grad()
def score(
    sequences: Tensor | Sequence[Tensor], model: FinalStates, baseline: FinalStates | None = None
) -> Quality:
    """Average over every position that has a next token in its sequence."""
    step = max(1, LOGITS_PER_CHUNK // len(model.head.weight))
    loss = baseline_loss = agreed = 0.0
    sizes, sequence_kl = [len(sequence) - 1 for sequence in sequences], [0.0] * len(sequences)
    for sequence, predictions in track(list(enumerate(sizes)), "Scoring"):
        for start in range(0, predictions, step):
            positions = slice(start, min(start + step, predictions))
            targets = sequences[sequence][1:][positions, None].to(model.head.weight.device)
            ours = model.log_probabilities(sequence, positions)
            loss += _summed_loss(ours, targets, model.name)
            if baseline is not None:
                theirs = baseline.log_probabilities(sequence, positions)
                baseline_loss += _summed_loss(theirs, targets, baseline.name)
                if theirs.shape[1] > ours.shape[1]:  # a padded embedding
                    theirs = theirs[:, : ours.shape[1]].log_softmax(dim=-1)
                sequence_kl[sequence] += (theirs.exp() * (theirs - ours[:, : theirs.shape[1]])).sum().item()
                agreed += (ours.argmax(dim=-1) == theirs.argmax(dim=-1)).sum().item()
    total = sum(sizes)
    if baseline is None:
        return Quality(perplexity(loss / total))
    return Quality(
        perplexity=perplexity(loss / total),
        baseline_perplexity=perplexity(baseline_loss / total),
        kl=sum(sequence_kl) / total,
        worst_window_kl=max(kl / size for kl, size in zip(sequence_kl, sizes, strict=True)),
        top1_agreement=agreed / total,
    )


def _summed_loss(log_probabilities: Tensor, targets: Tensor, name: str) -> float:
    loss = -log_probabilities.gather(1, targets).sum().item()
    if not math.isfinite(loss):
        raise SurgeryError(
            f"{name} gives non-finite logits. Try --dtype float32; if they stay, its weights are broken."
        )
    return loss


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # past this a float overflows, and JSON has no infinity
