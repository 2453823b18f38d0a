"""From pairs to an encoder-decoder's tokens."""

from dataclasses import dataclass

import torch

from surgery.architecture.model import Architecture
from surgery.data.encoding import Encoder
from surgery.data.packing import Share, alone
from surgery.data.rows import Item, Omissions, Pair
from surgery.data.sequences import Pairs, Sequences, first_fit


@dataclass(frozen=True)
class PairPacker:
    encoder: Encoder
    length: int
    architecture: Architecture
    share: Share = alone

    def encode(self, item: Item) -> Pairs:
        """One sequence, unpadded. A side that is too long is cut at its end."""
        assert isinstance(item, Pair)
        source, target = (
            self.encoder.checked(self.encoder.tokenizer(text, truncation=True, max_length=most).input_ids)
            for text, most in ((item.source, self.length), (item.target, self.length - 1))
        )
        start = self.architecture.setting("decoder_start_token_id") or 0
        asked, answer = (
            Sequences.of_text(torch.tensor([ids], dtype=torch.long)) for ids in (source, [start, *target])
        )
        return Pairs(**vars(answer), source=asked.tokens, source_positions=asked.positions)

    def pack(self, items: list[Item], omitted: Omissions) -> Sequences:
        pairs, _ = self.share(lambda some: (list(map(self.encode, some)), Omissions()), items)
        rows = first_fit([pair for pair in pairs if has_both_sides(pair)], self.length)
        return (
            Sequences.join(rows) if rows else Sequences.of_text(torch.zeros(0, self.length, dtype=torch.long))
        )


def has_both_sides(pair: Pairs) -> bool:
    return pair.source.shape[1] > 0 and pair.tokens.shape[1] > 1
