"""Sliding-window attention with a sink, a block of queries at a time, so that it costs tokens x window.

The first tokens are StreamingLLM's sink (Xiao et al., 2023), and the sink logit is gpt-oss's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256


class Summary(NamedTuple):
    """One more key, of logit `logits + slopes log n`, for the n tokens that a query no longer sees.

    A constant first token may join it, once the real one has left the window.
    """

    logits: Tensor  # [heads]
    slopes: Tensor  # [heads]
    values: Tensor  # [heads, head_dim]
    first_keys: Tensor | None = None  # [heads, head_dim]
    first_values: Tensor | None = None

    def seen_by(self, query: Tensor, scaling: float, evicted: Tensor) -> tuple[Tensor, Tensor]:
        """Its logits, [batch, heads, queries], and values. `evicted` is each query's n, [batch, queries]."""
        count, values = evicted[:, None].float(), self.values.float()[:, None]
        logits = self.logits.float()[:, None] + self.slopes.float()[:, None] * count.clamp(min=1).log()
        if self.first_keys is not None and self.first_values is not None:
            first = scaling * (query.float() * self.first_keys.float()[:, None]).sum(dim=3)
            values = values + (first - logits).sigmoid()[..., None] * (self.first_values[:, None] - values)
            logits = logits.logaddexp(first)
        return logits.masked_fill(count < 1, -torch.inf), values


@dataclass(frozen=True)
class Reach:
    """What a query sees."""

    window: int
    first_tokens: int = 0
    sink_logits: Tensor | None = None  # [heads]
    summary: Summary | None = None

    def evicted(self, ranks: Tensor) -> Tensor:
        """How many earlier tokens the queries of those ranks do not see."""
        return (ranks + 1 - self.window - self.first_tokens).clamp(min=0)


@dataclass(frozen=True)
class Places:
    """Where each key lies. Each is [batch or 1, keys]."""

    ranks: Tensor  # among the real tokens of its sequence; -1 for padding
    sequences: Tensor | None = None  # which of several packed ones it belongs to
    images: Tensor | None = None  # which image, whose tokens all see each other; -1 for text


def first_tokens(
    key: Tensor, value: Tensor, ranks: Tensor, count: int, held: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The keys and values of ranks 0 to `count`. One that is not among these comes from `held`."""
    found, index = (ranks[:, :, None] == torch.arange(count, device=ranks.device)).byte().max(dim=1)
    keys, values = (each.take_along_dim(index[:, None, :, None], dim=2) for each in (key, value))
    if held is None:
        return keys, values
    here = found.bool()[:, None, :, None]
    return keys.where(here, held[0]), values.where(here, held[1])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    reach: Reach,
    cap: float | None = None,
    places: Places | None = None,
    firsts: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """From [batch, heads, tokens, head_dim] to [batch, tokens, heads, head_dim].

    The queries are those of the last keys. `firsts` are the first tokens, if they may precede every key.
    """
    slots = torch.arange(key.shape[2], device=key.device)
    ranks, packed, images = vars(places or Places(slots[None])).values()
    ahead = 0 if images is None else int((images >= 0).sum(dim=1).max())
    past, outputs = key.shape[2] - query.shape[2], []
    wanted = torch.arange(reach.first_tokens, device=key.device)
    for start in range(past, key.shape[2], BLOCK):
        rows = slice(start, start + BLOCK)
        span = slice(max(0, start - reach.window + 1), rows.stop + ahead)
        distance, near = slots[rows, None] - slots[span], ranks[:, None, span]
        ordered = distance >= 0
        if images is not None:
            ordered = ordered | (
                (images[:, rows, None] == images[:, None, span]) & (images[:, rows, None] >= 0)
            )
        visible = ordered & (near >= 0) & ((distance < reach.window) | (near < reach.first_tokens))
        visible = visible | (distance == 0)  # or a row of padding would be all NaN
        keys, values, own = key[:, :, span], value[:, :, span], ranks
        if packed is not None:
            visible = visible & (packed[:, rows, None] == packed[:, None, span])
            # Only the sequence of the block's first query can have begun before the span.
            own, firsts = ranks.where(packed == packed[:, start, None], -1), None
        if reach.first_tokens:
            firsts = firsts or first_tokens(key, value, own, reach.first_tokens)
            in_span = (own[:, span, None] == wanted).any(dim=1, keepdim=True)
            visible = torch.cat([(wanted < own[:, rows, None]) & ~in_span, visible], dim=2)
            keys, values = torch.cat([firsts[0], keys], dim=2), torch.cat([firsts[1], values], dim=2)
        block = query[:, :, start - past : start - past + BLOCK]
        outputs.append(
            _mixed(block, keys, values, visible, scaling, cap, reach, ranks[:, rows]).transpose(1, 2)
        )
    return torch.cat(outputs, dim=1)


def _mixed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scaling: float,
    cap: float | None,
    reach: Reach,
    ranks: Tensor,
) -> Tensor:
    """A group's queries are passed as tokens, so each shared head is read once. `visible` has no heads."""
    grouped = query.reshape(*key.shape[:2], -1, query.shape[3]).to(value.dtype)
    sinks, summary = reach.sink_logits, reach.summary
    if cap is None and sinks is None and summary is None:
        mask = visible.repeat(1, query.shape[1] // key.shape[1], 1)[:, None]
        return F.scaled_dot_product_attention(
            grouped, key.to(value.dtype), value, mask, scale=scaling
        ).reshape(query.shape)
    logits = ((grouped * scaling) @ key.to(value.dtype).mT).view(*query.shape[:3], -1).float()
    logits = (logits if cap is None else (logits / cap).tanh() * cap).masked_fill(
        ~visible[:, None], -torch.inf
    )
    others = [] if sinks is None else [sinks.float()[:, None]]
    if summary:
        unseen, unseen_values = summary.seen_by(query, scaling, reach.evicted(ranks))
        others.append(unseen)
    logits = torch.cat([logits, *(each.expand(query.shape[:3])[..., None] for each in others)], dim=3)
    weights = logits.softmax(dim=3).to(value.dtype)
    mixed = (weights[..., : key.shape[2]].reshape(*grouped.shape[:3], -1) @ value).reshape(query.shape)
    return mixed + weights[..., -1:] * unseen_values.to(mixed) if summary else mixed
