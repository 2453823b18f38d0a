"""Recall probes: whether a model can retrieve something from far back in its context."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.data.encoding import Encoder
from surgery.errors import SurgeryError
from surgery.results.evaluation import Recall

DEPTHS = 0.0, 0.25, 0.5, 0.75  # one trial each: the share of the filler that comes before the thing to fetch
DEFAULT_SHARES = 8, 2, 1  # of the scoring sequence
SHORTEST = 16
LONGEST_COPY, COPY_CUE = 32, 2  # the first tokens of the repeat only say what to copy
STATEMENT, QUESTION = "\nThe secret code is {}. Remember it.\n", "\nThe secret code is"


@dataclass(frozen=True)
class Trial:
    tokens: Tensor
    answer: int  # how many of the last tokens

    @torch.no_grad()
    def right(self, model: PreTrainedModel) -> Tensor:
        """Whether each token of the answer is the likeliest, given the true ones before it."""
        tokens = self.tokens.to(model.device)
        logits = model(tokens[None, :-1], use_cache=False, logits_to_keep=self.answer).logits[0]
        return logits.argmax(dim=-1) == tokens[-self.answer :]


@dataclass(frozen=True)
class Probes:
    length: int
    passkeys: list[Trial]
    copies: list[Trial]

    def score(self, model: PreTrainedModel) -> Recall:
        found = [bool(trial.right(model).all()) for trial in self.passkeys]
        copied = torch.cat([trial.right(model) for trial in self.copies]).float().mean().item()
        return Recall(self.length, sum(found) / len(found) if found else None, copied)


def make_probes(encoder: Encoder, text: Tensor, lengths: list[int] | None, seq_len: int) -> list[Probes]:
    """`text` is the filler, repeated if it must be. The same text gives every model the same probes."""
    if lengths and min(lengths) < SHORTEST:
        raise SurgeryError(
            f"A probe of {min(lengths)} tokens has no room. Give --recall-lengths of {SHORTEST} or more."
        )
    lengths = lengths or [seq_len // share for share in DEFAULT_SHARES if seq_len // share >= SHORTEST]
    return [_probes(encoder, text, length) for length in sorted(set(lengths))]


def _probes(encoder: Encoder, text: Tensor, length: int) -> Probes:
    draw, words = random.Random(length), text.unique().tolist()

    def encoded(string: str) -> list[int]:
        return encoder.ids(string)

    def trial(planted: list[int], ending: list[int], answer: int, depth: float) -> Trial:
        room = length - len(planted) - len(ending)
        passage = text[(draw.randrange(len(text)) + torch.arange(room)) % len(text)]
        filler = encoder.with_bos(passage[None])[0].tolist()
        place = 1 + int(depth * (room - 1))  # the first token is the attention sink, or BOS
        return Trial(torch.tensor([*filler[:place], *planted, *filler[place:], *ending]), answer)

    passkeys, copies = [], []
    for depth in DEPTHS:
        code = draw.randrange(10_000, 100_000)
        statement, ending = encoded(STATEMENT.format(code)), encoded(f"{QUESTION} {code}")
        if len(statement) + len(ending) < length:
            passkeys.append(trial(statement, ending, len(ending) - len(encoded(QUESTION)), depth))
        run = draw.choices(words, k=min(LONGEST_COPY, length // 4))
        copies.append(trial(run, run, len(run) - COPY_CUE, depth))
    return Probes(length, passkeys, copies)
