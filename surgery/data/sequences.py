"""A batch of token sequences, each of which may pack several segments, and a model's states for it."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from surgery.data.marked import Positions

OPEN_SEQUENCES = 32


@dataclass(frozen=True)
class Sequences:
    """Each is [sequences, length]."""

    tokens: Tensor
    positions: Tensor  # back to 0 where a segment starts, which is how transformers finds its mask
    counted: Tensor  # whether the loss covers the prediction that is made here

    @staticmethod
    def of_text(tokens: Tensor) -> "Sequences":
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        return Sequences(tokens, positions, positions < tokens.shape[1] - 1)

    @staticmethod
    def join(parts: Sequence["Sequences"], dim: int = 0) -> "Sequences":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return type(parts[0])(*(torch.cat(field, dim) for field in fields))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(field[index] for field in vars(self).values()))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(field.to(device) for field in vars(self).values()))

    def split(self, size: int) -> list[Self]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def padded(self, length: int) -> Self:
        """Of one sequence. The padding is a segment of its own, which is not counted."""
        fields = {}
        for name, field in vars(self).items():
            missing = torch.arange(length - field.shape[1])[None]
            fields[name] = torch.cat([field, missing if "positions" in name else (missing * 0).to(field)], 1)
        return type(self)(**fields)

    @property
    def targets(self) -> Tensor:
        """The next token of each counted position."""
        return self.tokens.roll(-1, dims=1)[self.counted]

    def states(self, model: Any) -> Tensor:
        """[sequences, length, hidden], after the final norm."""
        return model.base_model(self.tokens, position_ids=self.positions, use_cache=False).last_hidden_state


@dataclass(frozen=True)
class Pairs(Sequences):
    """For an encoder-decoder. Each packed target attends only to its own source."""

    source: Tensor
    source_positions: Tensor

    def states(self, model: Any) -> Tensor:
        target, source = ((each == 0).cumsum(dim=1) for each in (self.positions, self.source_positions))

        def same(queries: Tensor, keys: Tensor) -> Tensor:
            return queries[:, None, :, None] == keys[:, None, None, :]

        encoded = model.encoder(self.source, attention_mask=same(source, source)).last_hidden_state
        return model.decoder(
            self.tokens,
            attention_mask=same(target, target).tril(),
            encoder_hidden_states=encoded,
            encoder_attention_mask=same(target, source),
            use_cache=False,
        ).last_hidden_state


def first_fit(segments: Iterable[Sequences], length: int) -> list[Sequences]:
    """Pack segments whole, each into the first of the latest sequences that has room."""
    rows: list[list[Sequences]] = []
    room: list[list[int]] = []
    for segment in segments:
        sizes = [field.shape[1] for field in vars(segment).values()]
        latest = range(max(0, len(rows) - OPEN_SEQUENCES), len(rows))
        row = next((row for row in latest if all(map(int.__ge__, room[row], sizes))), len(rows))
        if row == len(rows):
            rows.append([])
            room.append([length] * len(sizes))
        rows[row].append(segment)
        room[row] = [left - size for left, size in zip(room[row], sizes, strict=True)]
    return [Sequences.join(row, dim=1).padded(length) for row in rows]


def interleaved_order(counts: Iterable[int]) -> Tensor:
    """For the rows of several parts, one after another: an order that spreads each part evenly."""
    return torch.cat([torch.arange(1, count + 1) / count for count in counts]).argsort(stable=True)


@dataclass(frozen=True)
class Skipping(Sequences):
    """Whole sequences whose positions jump ahead."""

    @classmethod
    def of(cls, whole: Sequences, span: int, draw: random.Random) -> "Skipping":
        length = whole.tokens.shape[1]
        rows = (
            Positions.skipping(length, [draw.randrange(1, length)], draw.randint(length, span), draw)
            for _ in whole.tokens
        )
        return cls(whole.tokens, torch.stack([row.ids for row in rows]), whole.counted)

    def states(self, model: Any) -> Tensor:
        """Without a mask, transformers would take each jump for the start of a segment."""
        inputs = {"position_ids": self.positions, "attention_mask": torch.ones_like(self.tokens)}
        return model.base_model(self.tokens, **inputs, use_cache=False).last_hidden_state
