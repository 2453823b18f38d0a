"""Choose the sequences that an evaluation scores, and the filler of its long contexts."""

from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from surgery.data.corpus import Corpus, manual_tokens
from surgery.data.encoding import CHARACTERS_A_TOKEN, Encoder
from surgery.data.rows import Document, Omissions
from surgery.data.sampling import apportion
from surgery.data.shipped import TEXT_KINDS, shipped_texts
from surgery.results.evaluation import CHAT, LONG_CONTEXT, LONG_REPLIES

if TYPE_CHECKING:
    from surgery.evaluation.evaluator import Evaluator

# Each kind's sequences, [count, length], given how many are wanted in all.
TextChoice = Callable[["Evaluator", int], dict[str, Tensor]]


def opening(evaluator: "Evaluator", count: int) -> dict[str, Tensor]:
    """One file's first sequences, a folder's from throughout, and of a mixture, each text's share."""
    encoder, length = evaluator.encoder, evaluator.seq_len
    omitted, corpora = evaluator.omitted, evaluator.corpora
    if not corpora:
        return _shipped(encoder, count, length)
    parts, shares = [], apportion(count, [corpus.weight for corpus in corpora])
    for corpus, share in zip(corpora, shares, strict=True):
        if share and len(corpus.files(Omissions())) > 1:
            found = encoder.cut(corpus.sample(encoder, omitted, 0, share, length), length)
            taken = min(share, len(found))
            parts.append(found[torch.arange(taken) * len(found) // max(1, taken)])
        else:
            tokens = encoder.joined(corpus.items(omitted), omitted, share * length)
            parts.append(encoder.cut(tokens, length)[:share])
    return dict(zip(kind_names(corpora), parts, strict=True))


def kind_names(corpora: list[Corpus]) -> list[str]:
    """Never a whole path, since a card is published."""
    names = [CHAT, LONG_REPLIES, LONG_CONTEXT]
    for corpus in corpora:
        name = PurePath(corpus.data).name or "data"
        names.append(f"{name} ({len(names) - 2})" if name in names else name)
    return names[3:]


def _shipped(encoder: Encoder, count: int, length: int) -> dict[str, Tensor]:
    """A kind's documents take turns. If they run out, the manual that ships in Python makes up the rest."""
    found = {}
    for place, (name, documents) in enumerate(shipped_texts("evaluation").items()):
        share = len(range(place, count, len(TEXT_KINDS)))
        cuts = [
            encoder.cut(encoder.joined([Document(text)], Omissions(), share * length), length)
            for text in documents
        ]
        order = torch.cat([torch.arange(len(each)) for each in cuts]).argsort(stable=True)
        found[name] = torch.cat(cuts)[order][:share]
    if missing := count - sum(map(len, found.values())):
        found["the Python manual"] = encoder.cut(manual_tokens(encoder, missing * length), length)[:missing]
    return found


def filler(evaluator: "Evaluator", length: int) -> Tensor:
    """At least `length` tokens, if there are that many. Scored --data comes last, where KL is measured."""
    encoder, texts = evaluator.encoder, shipped_texts("evaluation")
    own = [each if encoder.bos is None else each[1:] for each in evaluator.sequences if evaluator.corpora]
    if sum(map(len, own)) >= length:
        return torch.cat(own)
    # In an order that ends the first sequence in prose, and the second in technical text.
    order = [("code", 0), ("prose", 1), ("technical", 0), ("code", 1), ("technical", 1), ("prose", 0)]
    tokens = torch.tensor(
        encoder.ids("\n".join(texts[name][place][-CHARACTERS_A_TOKEN * length :] for name, place in order))
    )
    if len(tokens) < length:
        tokens = torch.cat([manual_tokens(encoder, length - len(tokens)), tokens])
    return torch.cat([tokens[sum(map(len, own)) - length :] if own else tokens, *own])


def reading_text(evaluator: "Evaluator", length: int) -> Tensor:
    """Running text to ask about: --data, if it fills a context, or else the shipped prose and manuals."""
    encoder, corpora, texts = evaluator.encoder, evaluator.corpora, shipped_texts("evaluation")
    own = [encoder.joined(each.items(Omissions()), Omissions(), length // len(corpora)) for each in corpora]
    if sum(map(len, own)) >= evaluator.context:
        return torch.cat(own)
    return torch.cat([*own, torch.tensor(encoder.ids("\n\n".join([*texts["prose"], *texts["technical"]])))])
