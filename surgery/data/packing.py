"""Pack pieces of text into sequences. Documents are concatenated; a conversation attends only to itself."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.data.corpus import Piece, cut_sequences, with_bos
from surgery.data.sequences import Sequences, first_fit

PASSAGE_CHARACTERS = 2**14
TOKENISED_AT_ONCE = 64
PLACEHOLDER = "\ue000"  # a private-use character, which no template writes
# A template may put this many tokens between a reply and the token that ends its turn.
TURN_END_SLACK = 2


@dataclass(frozen=True)
class Packer:
    tokenizer: PreTrainedTokenizerBase
    length: int
    assistant_only: bool

    def pack(self, pieces: list[Piece]) -> Sequences:
        text = self._text_tokens([piece for piece in pieces if piece.messages is None])
        kinds = [
            Sequences.of_text(with_bos(cut_sequences(text, self.length), self.tokenizer)),
            *self._conversation_sequences([piece for piece in pieces if piece.messages]),
        ]
        # Interleaved, so that the end, which is held out, holds both kinds.
        progress = torch.cat([torch.arange(1, len(kind) + 1) / len(kind) for kind in kinds])
        sequences = Sequences.join(kinds)[progress.argsort(stable=True)]
        return sequences[sequences.counted.any(dim=1)]

    def _text_tokens(self, pieces: list[Piece]) -> Tensor:
        passages, tokens = list(_passages(pieces)), [torch.zeros(0, dtype=torch.long)]
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        for start in range(0, len(passages), TOKENISED_AT_ONCE):
            some = passages[start : start + TOKENISED_AT_ONCE]
            encoded = self.tokenizer(
                [passage.text for passage in some], add_special_tokens=False, verbose=False
            )
            for passage, ids in zip(some, encoded.input_ids, strict=True):
                tokens.append(torch.tensor(ids + end * passage.ends_document, dtype=torch.long))
        return torch.cat(tokens)

    def _conversation_sequences(self, conversations: list[Piece]) -> list[Sequences]:
        """Only a conversation longer than a sequence is cut."""
        rows = first_fit(
            (segment for piece in conversations for segment in self._segments(piece)), self.length
        )
        return [Sequences.join(rows)] if rows else []

    def _segments(self, conversation: Piece) -> Iterator[Sequences]:
        encoded = self.tokenizer(
            conversation.text,
            add_special_tokens=False,
            verbose=False,
            return_offsets_mapping=self.assistant_only,
        )
        tokens = torch.tensor(encoded.input_ids, dtype=torch.long)
        learnt = (
            self._replies(conversation, encoded) if self.assistant_only else torch.ones_like(tokens).bool()
        )
        for part, wanted in zip(tokens.split(self.length), learnt.split(self.length), strict=True):
            if wanted[1:].any():
                counted = torch.cat([wanted[1:], wanted.new_zeros(1)])
                yield Sequences(part[None], torch.arange(len(part))[None], counted[None])

    def _replies(self, conversation: Piece, encoded: Any) -> Tensor:
        """Which tokens the assistant wrote, the end of its turn included.

        Few templates mark them, so a reply is found as the text that changes when a placeholder replaces it.
        """
        text, messages = conversation.text, conversation.messages or []
        starts, ends = torch.tensor(encoded.offset_mapping).view(-1, 2).T
        replies, special = torch.zeros(len(starts), dtype=torch.bool), self.tokenizer.added_tokens_decoder
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            others = [
                *messages[:index],
                {"role": "assistant", "content": PLACEHOLDER},
                *messages[index + 1 :],
            ]
            without = self.tokenizer.apply_chat_template(others, tokenize=False)
            start = _shared_start(text, without)
            end = len(text) - _shared_start(text[start:][::-1], without[::-1])
            first, after = int((ends <= start).sum()), int((starts < end).sum())
            following = encoded.input_ids[after : after + TURN_END_SLACK + 1]
            turn_end = next((place for place, token in enumerate(following) if token in special), 0)
            replies[first : after + turn_end + 1] = True
        return replies


def _shared_start(first: str, second: str) -> int:
    """The length of their common prefix, by halving: conversations are long, and have many turns."""
    lengths = range(1, len(first) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _passages(pieces: list[Piece]) -> Iterator[Piece]:
    """Lines joined, since a tokenizer may treat the start of its input specially."""
    lines, characters = [], 0
    for piece in pieces:
        lines.append(piece.text)
        characters += len(piece.text)
        if piece.ends_document or characters >= PASSAGE_CHARACTERS:
            yield Piece("".join(lines), piece.ends_document)
            lines, characters = [], 0
    yield Piece("".join(lines))
