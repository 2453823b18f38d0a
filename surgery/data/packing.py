"""Pack text into training sequences. Documents are concatenated; a conversation attends only to itself."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surgery.data.encoding import Encoder
from surgery.data.rows import Conversation, Document, Item, Omissions, Pair
from surgery.data.sequences import Sequences, first_fit, interleaved_order
from surgery.data.templates import render
from surgery.errors import SurgeryError

PASSAGE_CHARACTERS = 2**14
PLACEHOLDER = "\ue000"  # a private-use character, which no template writes
# A template may put this many tokens between a reply and the token that ends its turn.
TURN_END_SLACK = 2


@dataclass(frozen=True)
class Encoded:
    tokens: Tensor
    learnt: Tensor | None  # of a segment that attends only to itself. None for running text


# Applies a function to a list of items. A distributed run gives each process a share of them.
Share = Callable[
    [Callable[[list[Item]], tuple[list[Any], Omissions]], list[Item]], tuple[list[Any], Omissions]
]


def alone(encode: Callable[[list[Item]], Any], items: list[Item]) -> Any:
    return encode(items)


@dataclass(frozen=True)
class Packer:
    encoder: Encoder
    length: int
    assistant_only: bool
    share: Share = alone
    packs: bool = True  # False for a model that would let one segment of a sequence see another

    def pack(self, items: list[Item], omitted: Omissions) -> Sequences:
        encoded, dropped = self.share(self._encode_all, list(_with_lines_joined(items)))
        omitted.merge(dropped)
        text = torch.cat([torch.zeros(0, dtype=torch.long), *(e.tokens for e in encoded if e.learnt is None)])
        apart = ((each.tokens, each.learnt) for each in encoded if each.learnt is not None)
        segments = (part for tokens, learnt in apart for part in self._parts(tokens, learnt))
        running = self.encoder.cut(text, self.length)
        rows = first_fit(segments, self.length) if self.packs else [s.padded(self.length) for s in segments]
        # Interleaved, so that the end, which is held out, has both.
        order = interleaved_order([len(running), len(rows)])
        sequences = Sequences.join([Sequences.of_text(running), *rows])[order]
        return sequences[sequences.counted.any(dim=1)]

    def _encode_all(self, items: list[Item]) -> tuple[list[Encoded], Omissions]:
        omitted = Omissions()
        return [self._encode(item, omitted) for item in items], omitted

    def _encode(self, item: Item, omitted: Omissions) -> Encoded:
        encoder, end = self.encoder, self.encoder.tokenizer.eos_token_id
        eos = [] if end is None else [end]
        if isinstance(item, Conversation):
            return self._conversation(item, omitted)
        if isinstance(item, Pair):
            ids, prompt = encoder.ids(item.content) + eos, encoder.ids(item.source)
            start = _shared_start(ids, prompt) if self.assistant_only else 0
            return Encoded(_tensor(ids), torch.arange(len(ids)) >= start)
        ending = eos if item.ends else []
        ids = encoder.ids(item.text) + ending if item.ids is None else encoder.checked(item.ids)
        return Encoded(
            _tensor(ids), torch.tensor(item.learnt) if item.learnt and self.assistant_only else None
        )

    def _conversation(self, conversation: Conversation, omitted: Omissions) -> Encoded:
        text = self.encoder.text_of(conversation, omitted) if conversation.messages else ""
        replies = [
            index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"
        ]
        skipped = {index for index in replies if conversation.skips(index)}
        marked = [index for index in replies if (index in skipped) != self.assistant_only]
        encoded = self.encoder.tokenizer(
            text, add_special_tokens=False, verbose=False, return_offsets_mapping=bool(marked)
        )
        learnt = torch.full((len(encoded.input_ids),), not self.assistant_only)
        for index in marked:
            learnt[self._reply(conversation, index, text, encoded)] = self.assistant_only
        if self.assistant_only and not learnt.any():
            omitted.add("Conversations with no reply to learn were left out", conversation.where)
        return Encoded(_tensor(self.encoder.checked(encoded.input_ids)), learnt)

    def _reply(self, conversation: Conversation, index: int, text: str, encoded: Any) -> slice:
        """The tokens of one reply, with the end of its turn.

        Few templates mark them, so a reply is found as the text that changes when a placeholder replaces it.
        """
        tokenizer, messages = self.encoder.tokenizer, list(conversation.messages)
        messages[index] = {"role": "assistant", "content": PLACEHOLDER}
        try:
            without = render(tokenizer, replace(conversation, messages=messages))
        except SurgeryError:  # a later turn needs this one's tool call, so both are rendered without those
            text, without = (
                render(tokenizer, replace(conversation, messages=each[: index + 1]))
                for each in (conversation.messages, messages)
            )
        if without == text:  # the template drops it
            return slice(0)
        start = _shared_start(text, without)
        end = len(text) - _shared_start(text[start:][::-1], without[::-1])
        starts, ends = torch.tensor(encoded.offset_mapping).view(-1, 2).T
        first, after = int((ends <= start).sum()), int((starts < end).sum())
        following = encoded.input_ids[after : after + TURN_END_SLACK + 1]
        special = tokenizer.added_tokens_decoder
        return slice(first, after + next((n for n, token in enumerate(following) if token in special), 0) + 1)

    def _parts(self, tokens: Tensor, learnt: Tensor) -> Iterator[Sequences]:
        """Only a segment longer than a sequence is cut. Each part starts with any BOS."""
        bos = _tensor([] if self.encoder.bos is None else [self.encoder.bos])
        skip, step = int(len(bos) > 0 and tokens[:1].equal(bos)), self.length - len(bos)
        for part, wanted in zip(tokens[skip:].split(step), learnt[skip:].split(step), strict=True):
            part, wanted = torch.cat([bos, part]), torch.cat([bos < 0, wanted])
            if wanted[1:].any():
                counted = torch.cat([wanted[1:], wanted.new_zeros(1)])
                yield Sequences(part[None], torch.arange(len(part))[None], counted[None])


def _tensor(ids: list[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.long)


def _shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common prefix, by halving: conversations are long, and have many turns."""
    lengths = range(1, len(first) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _with_lines_joined(items: list[Item]) -> Iterator[Item]:
    """Running text in passages, since a tokenizer may treat the start of its input specially."""
    lines, characters = [], 0
    for item in items:
        if not isinstance(item, Document) or item.ids is not None:
            yield item
            continue
        lines.append(item.text)
        characters += len(item.text)
        if item.ends or characters >= PASSAGE_CHARACTERS:
            yield Document("".join(lines), item.ends)
            lines, characters = [], 0
    yield Document("".join(lines), ends=False)
