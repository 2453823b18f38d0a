"""Calibration text in batches: some windows to fit on, some kept aside, and many short openings."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from surgery.data import digest

HELD_OUT_SHARE = 1 / 16
# A window's first token becomes the attention sink, and long windows hold too few of them to fit on.
OPENING_LENGTH = 4
OPENING_SHARE = 1 / 16
BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [windows, length]
    role: Literal["fit", "opening", "held_out"]


@dataclass(frozen=True)
class CalibrationText:
    name: str
    batches: list[Batch]

    @classmethod
    def arrange(cls, name: str, windows: Tensor, vocabulary: int, seed: int) -> "CalibrationText":
        """The last of [count, length] `windows` are kept aside."""
        generator = torch.Generator().manual_seed(seed)
        aside = min(max(2, round(len(windows) * HELD_OUT_SHARE)), len(windows) // 2)
        fitted, held_out = windows[:-aside], windows[-aside:]
        length = min(OPENING_LENGTH, windows.shape[1])
        pieces = fitted.unfold(1, length, length).flatten(0, 1)
        count = max(16, round(windows.numel() * OPENING_SHARE / length))
        openings = pieces[torch.randint(len(pieces), (count,), generator=generator)]
        # A prompt may start with any token, not only the corpus's common ones.
        openings[::2, 0] = torch.randint(vocabulary, (len(openings[::2]),), generator=generator)

        def batched(rows: Tensor) -> tuple[Tensor, ...]:
            return rows.split(max(1, BATCH_TOKENS // rows.shape[1]))

        batches = [Batch(tokens, "fit") for tokens in batched(fitted)]
        batches += [Batch(tokens, "opening") for tokens in batched(openings)]
        return cls(name, batches + [Batch(tokens, "held_out") for tokens in batched(held_out)])

    def indices(self, *roles: str) -> list[int]:
        return [index for index, batch in enumerate(self.batches) if batch.role in roles]

    def windows(self, role: str) -> Tensor:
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
