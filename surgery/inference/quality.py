"""Perplexity, KL and top-1 agreement, without ever holding a whole sequence's logits."""

import math
from collections.abc import Iterable, Sequence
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


@dataclass(frozen=True)
class TokenScores:
    """Each is [tokens]. With no baseline, the last two compare the model with itself."""

    loss: Tensor
    right: Tensor  # whether the true token is the likeliest
    kl: Tensor
    agrees: Tensor  # with the baseline, on the likeliest token

    def __getitem__(self, tokens: slice) -> "TokenScores":
        return TokenScores(*(each[tokens] for each in vars(self).values()))

    @staticmethod
    def join(parts: Iterable["TokenScores"]) -> "TokenScores":
        return TokenScores(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


@torch.no_grad()
def token_scores(targets: Tensor, models: Sequence[FinalStates]) -> list[TokenScores]:
    """Each model's, with the first as the baseline. Row i of a model's joined states predicts targets[i].

    A model with fewer states is scored on that many.
    """
    step = max(1, LOGITS_PER_CHUNK // len(models[0].head.weight))
    states = [torch.cat(list(model.hidden)) for model in models]
    scores: list[list[TokenScores]] = [[] for _ in models]
    theirs = weights = their_likeliest = torch.empty(0)
    for start in track(range(0, len(targets), step), "Scoring"):
        for place, (model, hidden) in enumerate(zip(models, states, strict=True)):
            if not len(rows := hidden[start : start + step]):
                continue
            ours = model.head.log_probabilities(rows)
            wanted, likeliest = targets[start : start + len(rows)].to(ours.device), ours.argmax(dim=-1)
            loss = -ours.gather(1, wanted[:, None])[:, 0]
            if not loss.isfinite().all():
                raise SurgeryError(
                    f"{model.name} gives non-finite logits. Try --dtype float32; if they stay, its weights "
                    "are broken."
                )
            if place:
                kl = _kl(theirs[: len(rows)], weights[: len(rows)], ours)
            else:
                theirs, weights, their_likeliest, kl = ours, ours.exp(), likeliest, torch.zeros_like(loss)
            found = loss, likeliest == wanted, kl, likeliest == their_likeliest[: len(rows)]
            scores[place].append(TokenScores(*(each.cpu() for each in found)))
    return list(map(TokenScores.join, scores))


def _kl(theirs: Tensor, weights: Tensor, ours: Tensor) -> Tensor:
    """`weights` is exp(theirs). Overwrites `ours`. Either embedding may be padded."""
    if theirs.shape[1] > ours.shape[1]:
        theirs = theirs[:, : ours.shape[1]].log_softmax(dim=-1)
        weights = theirs.exp()
    return ours[:, : theirs.shape[1]].sub_(theirs).mul_(weights).sum(dim=-1).neg_()


def mean(values: Tensor) -> float:
    return values.double().mean().item() + 0.0  # never -0.0


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # past this a float overflows, and JSON has no infinity
