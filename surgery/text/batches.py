"""Calibration text in batches: some sequences to fit on, some held out, and many short prefixes."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from surgery.data.encoding import Encoder, digest
from surgery.data.marked import Marked, Positions, Role, prediction_weights
from surgery.text.spec import HELD_OUT_SHARE

# A sequence's first token becomes the attention sink, and long sequences hold too few of them to fit on.
PREFIX_SHARES = {1: 1 / 16, 4: 1 / 32}  # of the tokens, by length
BATCH_TOKENS = 2048


def held_out_count(sequences: int) -> int:
    return min(max(2, round(sequences * HELD_OUT_SHARE)), sequences // 2)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [sequences, length]
    role: Role
    kinds: Tensor | None = None  # as in Marked. Without them, every token counts the same
    gaps: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, marked: Marked, role: Role) -> "Batch":
        return cls(marked.tokens[None], role, marked.kinds[None], marked.gaps)

    @property
    def positions(self) -> Positions:
        return Positions(self.tokens.shape[1], self.gaps)

    @cached_property
    def weights(self) -> Tensor:
        """Of each place's prediction."""
        if self.kinds is None:
            return torch.ones(self.tokens.shape)
        return prediction_weights(self.tokens, self.kinds)

    def cropped(self, rows: slice, length: int) -> "Batch":
        kinds = None if self.kinds is None else self.kinds[rows, :length]
        return Batch(self.tokens[rows, :length], self.role, kinds, self.positions.first(length).gaps)


def _batched(sequences: Tensor, role: Role) -> list[Batch]:
    return [Batch(tokens, role) for tokens in sequences.split(max(1, BATCH_TOKENS // sequences.shape[1]))]


def _prefixes(fitted: list[Tensor], tokens: int, encoder: Encoder, seed: int) -> list[Batch]:
    generator, batches = torch.Generator().manual_seed(seed), []
    for length, share in PREFIX_SHARES.items():
        if length < min(map(len, fitted)):
            pieces = torch.cat([sequence.unfold(0, length, length) for sequence in fitted])
            count = max(16, round(tokens * share / length))
            prefixes = pieces[torch.randint(len(pieces), (count,), generator=generator)]
            # A prompt may start with any token, not only the corpus's common ones.
            prefixes[::2, 0] = torch.randint(encoder.vocabulary, (len(prefixes[::2]),), generator=generator)
            if encoder.bos is not None:  # a quarter stay without, since some programs leave BOS out
                prefixes[torch.arange(count) % 4 > 0, 0] = encoder.bos
            batches += _batched(prefixes, "prefix")
    return batches


@dataclass(frozen=True)
class CalibrationText:
    name: str
    batches: list[Batch]

    @classmethod
    def arrange(cls, name: str, sequences: Tensor, encoder: Encoder, seed: int) -> "CalibrationText":
        """The last of [count, length] `sequences` are held out."""
        held = held_out_count(len(sequences))
        fitted, held_out = sequences[:-held], sequences[-held:]
        prefixes = _prefixes(list(fitted), sequences.numel(), encoder, seed)
        return cls(name, _batched(fitted, "fit") + prefixes + _batched(held_out, "held_out"))

    @classmethod
    def of(
        cls, name: str, fitted: list[Marked], held_out: list[Marked], encoder: Encoder, seed: int
    ) -> "CalibrationText":
        tokens = sum(len(each.tokens) for each in (*fitted, *held_out))
        prefixes = _prefixes([each.tokens for each in fitted], tokens, encoder, seed)
        batches = [Batch.of(each, "fit") for each in fitted] + prefixes
        return cls(name, batches + [Batch.of(each, "held_out") for each in held_out])

    def indices(self, *roles: Role) -> list[int]:
        return [index for index, batch in enumerate(self.batches) if batch.role in roles]

    def sequences(self, role: Role) -> list[Tensor]:
        return [row for batch in self.batches if batch.role == role for row in batch.tokens]

    @property
    def span(self) -> int:
        """The positions that its longest sequence covers."""
        return max(batch.positions.span for batch in self.batches)

    @property
    def seq_len(self) -> int:
        return min(batch.tokens.shape[1] for batch in self.batches if batch.role != "prefix")

    @property
    def tokens(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches if batch.role != "prefix")

    @property
    def digest(self) -> str:
        return digest(torch.cat([batch.tokens.flatten() for batch in self.batches]))
