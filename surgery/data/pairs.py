"""From rows with a source and a target to an encoder-decoder's tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from surgery.architecture.model import Architecture
from surgery.data.corpus import Piece
from surgery.data.sequences import Pairs, Sequences, first_fit


@dataclass(frozen=True)
class PairPacker:
    tokenizer: PreTrainedTokenizerBase
    length: int
    architecture: Architecture

    def encode(self, pieces: Iterable[Piece]) -> Iterator[Pairs]:
        """One sequence for each, unpadded. A side that is too long is cut at its end."""
        start = self.architecture.setting("decoder_start_token_id") or 0
        for piece in pieces:
            source = self.tokenizer(piece.text, truncation=True, max_length=self.length).input_ids
            target = self.tokenizer(piece.target, truncation=True, max_length=self.length - 1).input_ids
            if source and target:
                asked, answer = (Sequences.of_text(torch.tensor([ids])) for ids in (source, [start, *target]))
                yield Pairs(**vars(answer), source=asked.tokens, source_positions=asked.positions)

    def pack(self, pieces: list[Piece]) -> Sequences:
        rows = first_fit(self.encode(pieces), self.length)
        return (
            Sequences.join(rows) if rows else Sequences.of_text(torch.zeros(0, self.length, dtype=torch.long))
        )
