"""Sliding-window attention with a sink, a block of queries at a time, so that it costs tokens x window.

The first tokens are StreamingLLM's sink (Xiao et al., 2023), and the sink logit is gpt-oss's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .summary import FittedSummary, Seen, Summary

BLOCK = 128


@dataclass(frozen=True)
class Reach:
    """What a query sees."""

    window: int
    first_tokens: int = 0
    sink_logits: Tensor | None = None  # [heads]
    summary: Summary | FittedSummary | None = None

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
    past, results = key.shape[2] - query.shape[2], []
    wanted = torch.arange(reach.first_tokens, device=key.device)
    needs_total = cap is not None or reach.sink_logits is not None or reach.summary is not None
    query, key = query * scaling, key.to(value.dtype)
    keys_in, values_in = _slicer(key), _slicer(value)
    blocks = query.to(value.dtype).split(BLOCK, dim=2)
    for start, block in zip(range(past, key.shape[2], BLOCK), blocks, strict=True):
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
        keys, values, own = keys_in(span), values_in(span), ranks
        if packed is not None:
            visible = visible & (packed[:, rows, None] == packed[:, None, span])
            # Only the sequence of the block's first query can have begun before the span.
            own, firsts = ranks.where(packed == packed[:, start, None], -1), None
        if reach.first_tokens:
            firsts = firsts or first_tokens(key, value, own, reach.first_tokens)
            in_span = (own[:, span, None] == wanted).any(dim=1, keepdim=True)
            visible = torch.cat([(wanted < own[:, rows, None]) & ~in_span, visible], dim=2)
            keys, values = torch.cat([firsts[0].to(keys), keys], dim=2), torch.cat([firsts[1], values], dim=2)
        diagonal = reach.first_tokens + start - span.start if needs_total else None
        results.append(_mixed(block, keys, values, visible, cap, diagonal))
    mixed, *total = (torch.cat(parts, dim=2) for parts in zip(*results, strict=True))
    if reach.sink_logits is not None:
        sinks = reach.sink_logits.float()[:, None]
        mixed, total = mixed * (total[0] - sinks).sigmoid()[..., None].to(mixed), [total[0].logaddexp(sinks)]
    if reach.summary is not None:
        mixed = reach.summary.completed(Seen(query, mixed, total[0], reach.evicted(ranks[:, past:])))
    return mixed.transpose(1, 2).contiguous()


def causal(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """As `attend`, for whole sequences that nothing else masks."""
    if value.is_cuda and value.dtype == torch.float32:  # there, only a quadratic kernel shares heads
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    shares = key.shape[1] < query.shape[1]
    mixed = F.scaled_dot_product_attention(
        query.to(value), key.to(value), value, is_causal=True, scale=scaling, enable_gqa=shares
    )
    return mixed.transpose(1, 2).contiguous()


def _slicer(heads: Tensor) -> Callable[[slice], Tensor]:
    """By tokens. The gradient of each plain slice would be as large as the whole."""
    if not heads.requires_grad:
        return lambda span: heads[:, :, span]
    pieces = heads.split(BLOCK, dim=2)

    def sliced(span: slice) -> Tensor:
        first, skipped = divmod(span.start, BLOCK)
        joined = torch.cat(pieces[first : -(-span.stop // BLOCK)], dim=2)
        return joined[:, :, skipped : skipped + span.stop - span.start]

    return sliced


def _mixed(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, cap: float | None, diagonal: int | None
) -> tuple[Tensor, ...]:
    """The output of scaled queries. With the `diagonal` of their own keys, also their log-sum-exp.

    A group's queries are passed as tokens, so each shared head is read once. `visible` has no heads.
    """
    grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
    hidden = query.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)[:, None]
    has_gradients = any(part.requires_grad for part in (query, key, value))
    if diagonal is None or (query.is_cpu and cap is None and not has_gradients):
        mask = hidden.repeat(1, 1, query.shape[1] // key.shape[1], 1)
        if diagonal is None:
            mixed = F.scaled_dot_product_attention(grouped, key, value, mask, scale=1.0)
            return (mixed.reshape(query.shape),)
        # SDPA's own kernel, which also gives the log-sum-exp, though with no gradient.
        mixed, total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            grouped, key, value, attn_mask=mask, scale=1.0
        )
        return mixed.reshape(query.shape), total.reshape(query.shape[:3])
    logits = (grouped @ key.mT).view(*query.shape[:3], -1)
    logits = logits if cap is None else (logits / cap).tanh() * cap
    logarithms = (logits + hidden).log_softmax(dim=3, dtype=torch.float32)
    total = logits.diagonal(diagonal, 2, 3) - logarithms.diagonal(diagonal, 2, 3)
    weights = logarithms.exp().to(value.dtype).reshape(*grouped.shape[:3], -1)
    return (weights @ value).reshape(query.shape), total
