"""From documents, conversations and pairs to token ids, and sequences that start with BOS."""

import hashlib
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.data.rows import Conversation, Document, Item, Omissions, Pair
from surgery.data.templates import count_dropped, render
from surgery.errors import SurgeryError

# Text is read until it holds this many tokens more than were asked for, so that where reading
# stopped cannot change how the wanted part is tokenised.
TOKEN_MARGIN = 256
CHARACTERS_A_TOKEN = 5  # more than most text has


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, embedding_rows: int) -> None:
        self.tokenizer, self._embedding_rows = tokenizer, embedding_rows
        bos = tokenizer.bos_token_id
        self.bos = bos if bos is not None and tokenizer("a").input_ids[:1] == [bos] else None

    @property
    def vocabulary(self) -> int:
        """The ids that both the tokenizer and the model have."""
        return min(len(self.tokenizer), self._embedding_rows)

    def ids(self, text: str) -> list[int]:
        return self.checked(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def checked(self, ids: list[int]) -> list[int]:
        for token in (max(ids, default=0), min(ids, default=0)):
            if not 0 <= token < self._embedding_rows:
                known = 0 <= token < len(self.tokenizer)
                cause = (
                    f"The tokenizer reads it as {self.tokenizer.decode([token])!r}. Remove that from the "
                    "text, or resize the embedding."
                    if known
                    else "Were these ids made by another tokenizer?"
                )
                raise SurgeryError(
                    f"The text has the token id {token:,}, and the model's embedding has "
                    f"{self._embedding_rows:,} rows. {cause}"
                )
        return ids

    def text_of(self, item: Item, omitted: Omissions) -> str:
        """A blank line follows a document. Training puts EOS there instead."""
        if isinstance(item, Conversation):
            count_dropped(self.tokenizer, item, text := render(self.tokenizer, item), omitted)
            return text
        ends = isinstance(item, Pair) or item.ends
        return item.content + "\n\n" if ends and not item.content.endswith("\n") else item.content

    def joined(self, items: Iterable[Item], omitted: Omissions, limit: int | None = None) -> Tensor:
        """The first `limit` tokens, or all there are, as if the text were tokenised whole."""
        done: list[int] = []
        text: list[str] = []
        wanted = math.inf if limit is None else limit + TOKEN_MARGIN
        characters, enough = 0, CHARACTERS_A_TOKEN * wanted
        for item in items:
            if isinstance(item, Document) and item.ids is not None:
                done, text = done + self.ids("".join(text)) if text else done, []
                done += self.checked(item.ids)
                characters += CHARACTERS_A_TOKEN * len(item.ids)
            else:
                text.append(self.text_of(item, omitted))
                characters += len(text[-1])
            if characters >= enough:
                # Only as much as is needed, since one row may be very long.
                cut = "".join(text)[: int(enough)]
                if len(ids := done + self.ids(cut)) >= wanted:
                    break
                enough = 2 * enough
        else:
            ids = done + self.ids("".join(text))
        return torch.tensor(ids[:limit], dtype=torch.long)

    def cut(self, tokens: Tensor, length: int) -> Tensor:
        """Consecutive sequences, [count, length], each of which starts with BOS if the tokenizer adds it."""
        if self.bos is None:
            return cut_sequences(tokens, length)
        sequences, start, bos = [tokens[:0].view(0, length)], 0, tokens.new_tensor([self.bos])
        while start < len(tokens):
            start += int(tokens[start] == self.bos)
            if len(part := tokens[start : start + length - 1]) == length - 1:
                sequences.append(torch.cat([bos, part])[None])
            start += length - 1
        return torch.cat(sequences)

    def with_bos(self, sequences: Tensor) -> Tensor:
        """Each of [count, length] that lacks BOS gains it, and loses its last token."""
        if self.bos is None:
            return sequences
        shifted = torch.cat([torch.full_like(sequences[:, :1], self.bos), sequences[:, :-1]], dim=1)
        return torch.where(sequences[:, :1] == self.bos, sequences, shifted)


def cut_sequences(tokens: Tensor, length: int) -> Tensor:
    """Consecutive sequences, [count, length]. The remainder is dropped."""
    return tokens[: len(tokens) // length * length].view(-1, length)


def digest(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.contiguous().numpy().tobytes()).hexdigest()
