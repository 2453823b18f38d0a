"""Calibration text in batches: some sequences to fit on, some held out, and many short prefixes."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.data.encoding import Encoder, digest

HELD_OUT_SHARE = 1 / 16
# A sequence's first token becomes the attention sink, and long sequences hold too few of them to fit on.
PREFIX_SHARES = {1: 1 / 16, 4: 1 / 32}  # of the tokens, by length
BATCH_TOKENS = 2048

Role = Literal["fit", "prefix", "held_out"]


def held_out_count(sequences: int) -> int:
    return min(max(2, round(sequences * HELD_OUT_SHARE)), sequences // 2)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [sequences, length]
    role: Role


def _batched(sequences: Tensor, role: Role) -> list[Batch]:
    return [Batch(tokens, role) for tokens in sequences.split(max(1, BATCH_TOKENS // sequences.shape[1]))]


@dataclass(frozen=True)
class CalibrationText:
    name: str
    batches: list[Batch]
    warnings: list[str] = field(default_factory=list)  # of what was left out of the data
    text_format: int = TEXT_FORMAT

    @classmethod
    def arrange(cls, name: str, sequences: Tensor, encoder: Encoder, seed: int) -> "CalibrationText":
        """The last of [count, length] `sequences` are held out."""
        generator = torch.Generator().manual_seed(seed)
        held = held_out_count(len(sequences))
        fitted, held_out = sequences[:-held], sequences[-held:]
        batches = _batched(fitted, "fit")
        for length, share in PREFIX_SHARES.items():
            if length < sequences.shape[1]:
                pieces = fitted.unfold(1, length, length).flatten(0, 1)
                count = max(16, round(sequences.numel() * share / length))
                prefixes = pieces[torch.randint(len(pieces), (count,), generator=generator)]
                # A prompt may start with any token, not only the corpus's common ones.
                prefixes[::2, 0] = torch.randint(
                    encoder.vocabulary, (len(prefixes[::2]),), generator=generator
                )
                if encoder.bos is not None:  # a quarter stay without, since some programs leave BOS out
                    prefixes[torch.arange(count) % 4 > 0, 0] = encoder.bos
                batches += _batched(prefixes, "prefix")
        return cls(name, batches + _batched(held_out, "held_out"))

    def indices(self, *roles: Role) -> list[int]:
        return [index for index, batch in enumerate(self.batches) if batch.role in roles]

    def sequences(self, role: Role) -> Tensor:
        return torch.cat([batch.tokens for batch in self.batches if batch.role == role])

    @property
    def seq_len(self) -> int:
        return self.batches[0].tokens.shape[1]

    @property
    def tokens(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches if batch.role != "prefix")

    @property
    def digest(self) -> str:
        return digest(torch.cat([batch.tokens.flatten() for batch in self.batches]))
