"""Calibration text in batches: some windows to fit on, some kept aside, and many short openings."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from surgery.data.corpus import digest

HELD_OUT_SHARE = 1 / 16
# A window's first token becomes the attention sink, and long windows hold too few of them to fit on.
OPENING_SHARES = {1: 1 / 16, 4: 1 / 32}  # of the tokens, by length
BATCH_TOKENS = 2048

Role = Literal["fit", "opening", "held_out"]


def held_out_count(windows: int) -> int:
    return min(max(2, round(windows * HELD_OUT_SHARE)), windows // 2)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [windows, length]
    role: Role


def _batched(windows: Tensor, role: Role) -> list[Batch]:
    return [Batch(tokens, role) for tokens in windows.split(max(1, BATCH_TOKENS // windows.shape[1]))]


@dataclass(frozen=True)
class CalibrationText:
    name: str
    batches: list[Batch]

    @classmethod
    def arrange(cls, name: str, windows: Tensor, vocabulary: int, seed: int) -> "CalibrationText":
        """The last of [count, length] `windows` are kept aside."""
        generator = torch.Generator().manual_seed(seed)
        aside = held_out_count(len(windows))
        fitted, held_out = windows[:-aside], windows[-aside:]
        batches = _batched(fitted, "fit")
        for length, share in OPENING_SHARES.items():
            if length < windows.shape[1]:
                pieces = fitted.unfold(1, length, length).flatten(0, 1)
                count = max(16, round(windows.numel() * share / length))
                openings = pieces[torch.randint(len(pieces), (count,), generator=generator)]
                # A prompt may start with any token, not only the corpus's common ones.
                openings[::2, 0] = torch.randint(vocabulary, (len(openings[::2]),), generator=generator)
                batches += _batched(openings, "opening")
        return cls(name, batches + _batched(held_out, "held_out"))

    def indices(self, *roles: Role) -> list[int]:
        return [index for index, batch in enumerate(self.batches) if batch.role in roles]

    def windows(self, role: Role) -> Tensor:
        return torch.cat([batch.tokens for batch in self.batches if batch.role == role])

    @property
    def seq_len(self) -> int:
        return self.batches[0].tokens.shape[1]

    @property
    def tokens(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches if batch.role != "opening")

    @property
    def digest(self) -> str:
        return digest(torch.cat([batch.tokens.flatten() for batch in self.batches]))
