"""Fit one key and value for each head, to stand in for the tokens that have left its window.

A window renormalises attention over what is left, which ruins a head whose sink is not a first token, or
which averages over the whole text. docs/methods/windows.md says why.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import islice, product

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.inference.call import Attend, Heads
from surgery.methods.layer import Layer, Replacement
from surgery.methods.sampled_queries import heads_of
from surgery.modeling.summary import Summary
from surgery.modeling.window_kernel import Reach
from surgery.modeling.window_shape import WindowShape

SAMPLED_QUERIES, QUERIES_AT_ONCE, MOST_SEQUENCES = 256, 64, 6
# Tried for each head. Offsets are from the logit that the evicted tokens have together.
SLOPES, OFFSETS = (0.0, 0.25, 0.5, 0.75, 1.0), (-12.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0)
RIDGE = 2e-3  # on the value, towards the evicted tokens' mean. It matches a share of about 5%
UNUSED_LOGIT = -100.0

Token = tuple[Tensor, Tensor]  # its key and value, each [kv_heads, head_dim]


@dataclass(frozen=True)
class Samples:
    """For some queries of each head: [heads, queries], and for outputs [heads, queries, head_dim]."""

    log_evicted: Tensor  # of the number of tokens
    evicted_odds: Tensor  # the logarithm of their share of the attention, over the rest's
    seen_logit: Tensor  # the log-sum-exp over what the query still sees
    seen_output: Tensor
    wanted: Tensor

    @classmethod
    def of(cls, heads: Heads, reach: Reach, first: Token | None = None) -> "Samples":
        """A `first` token takes the place of the real one in what is still seen."""
        rows = _rows(heads, reach)
        whole_logit, wanted = _attended(heads, rows)
        seen_logit, seen_output = _attended(_seen(heads, reach, first), rows)
        odds = (whole_logit - seen_logit).clamp(1e-6, 30).expm1().log()
        count = reach.evicted(rows).float().log().expand_as(odds)
        return cls(count, odds, seen_logit, seen_output, wanted)

    @classmethod
    def joined(cls, parts: list["Samples"]) -> "Samples":
        return cls(*(torch.cat([getattr(each, f.name) for each in parts], dim=1) for f in fields(cls)))


def _seen(heads: Heads, reach: Reach, first: Token | None) -> Heads:
    if first is None:
        return replace(heads, reach=reach)
    key, value = heads.key.clone(), heads.value.clone()
    key[0, :, 0], value[0, :, 0] = first
    return replace(heads, key=key, value=value, reach=reach)


def _mean_first(sequences: Iterable[Heads]) -> Token:
    tokens = [torch.stack([each.key[0, :, 0].float(), each.value[0, :, 0].float()]) for each in sequences]
    key, value = torch.stack(tokens).mean(dim=0)
    return key, value


def _with_first(summary: Summary, first: Token) -> Summary:
    keys, values = (each.repeat_interleave(len(summary.logits) // len(each), dim=0) for each in first)
    return summary._replace(first_keys=keys, first_values=values)


def _rows(heads: Heads, reach: Reach) -> Tensor:
    """Of queries that have lost tokens: half evenly spaced, and half at even ratios."""
    low, high, count = reach.window + reach.first_tokens, heads.key.shape[2] - 1, SAMPLED_QUERIES // 2
    spaced = torch.linspace(low, high, count), torch.linspace(math.log(low), math.log(high), count).exp()
    return torch.cat(spaced).round().long().to(heads.key.device)


def _attended(heads: Heads, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's log-sum-exp of logits at those rows, and its output."""
    key, value, totals, outputs = heads.key[0].float(), heads.value[0].float(), [], []
    for part in rows.split(QUERIES_AT_ONCE):
        query = heads.query[0][:, part].float() * heads.scaling
        logits = (query.reshape(len(key), -1, key.shape[2]) @ key.mT).view(*query.shape[:2], -1)
        logits = logits if heads.cap is None else (logits / heads.cap).tanh() * heads.cap
        total = logits.masked_fill_(~heads.visible(part), -torch.inf).logsumexp(dim=2)
        total = total if heads.sinks is None else total.logaddexp(heads.sinks.float()[:, None])
        weights = logits.sub_(total[..., None]).exp_().view(len(key), -1, key.shape[1])
        totals.append(total)
        outputs.append((weights @ value).view(query.shape))
    return torch.cat(totals, dim=1), torch.cat(outputs, dim=1)


def fit_summary(samples: Samples) -> Summary:
    """For each logit and slope the best value has a closed form. Each head keeps its least error."""
    evicted, seen = samples.evicted_odds.sigmoid()[..., None], samples.seen_output
    missing, mass = samples.wanted - seen, evicted.sum(dim=1)
    mean_value, ridge = (missing + evicted * seen).sum(dim=1) / mass, RIDGE * seen.shape[1]

    def attempt(slope: float, offset: float) -> tuple[Tensor, ...]:
        rest = (slope * samples.log_evicted - samples.seen_logit)[..., None]
        logit = (evicted * (samples.evicted_odds[..., None] - rest)).sum(dim=1) / mass + offset
        share = (logit[:, None] + rest).sigmoid()
        goal = missing + share * seen
        value = ((share * goal).sum(dim=1) + ridge * mean_value) / (share.square().sum(dim=1) + ridge)
        error = (goal - share * value[:, None]).square().sum(dim=(1, 2))
        error += ridge * (value - mean_value).square().sum(dim=1)
        return error, logit[:, 0], torch.full_like(error, slope), value

    errors, *parts = map(
        torch.stack, zip(*(attempt(*each) for each in product(SLOPES, OFFSETS)), strict=True)
    )
    best = errors.argmin(dim=0)
    return Summary(*(part[best, torch.arange(len(best), device=best.device)] for part in parts))


def _evicts(heads: Heads, reach: Reach) -> bool:
    return heads.key.shape[2] > reach.window + reach.first_tokens


def _fitted_reach(shape: WindowShape) -> Reach:
    """A constant first token is fitted as if it were the real one."""
    return Reach(shape.window, shape.first_tokens or 1)


def summary_stand_in(shape: WindowShape, heads: Heads) -> Attend:
    reach, summary = _fitted_reach(shape), None
    if _evicts(heads, reach):
        summary = fit_summary(Samples.of(heads, reach))
        summary = _with_first(summary, _mean_first([heads])) if shape.sink == "constant" else summary
    return lambda heads: heads.attended(Reach(shape.window, shape.first_tokens, None, summary))


def summary_for(layer: Layer, new: Replacement, shape: WindowShape) -> Summary:
    """`new` has the layer's weights, which may share more heads than the source's."""
    assert isinstance(new.attention, AttentionWeights)
    reach, own = _fitted_reach(shape), layer.model.sliding_windows[layer.index]
    old, device, parts, first = layer.weights, layer.observed.runtime.device, [], None
    weights = new.attention.to(torch.float32).to(device)
    regrouped = weights.kv_heads < old.kv_heads
    if shape.sink == "constant":
        calls = islice(layer.observed.calls(), MOST_SEQUENCES)
        first = _mean_first(heads_of(weights, call) if regrouped else call.heads for call in calls)
    for call in islice(
        (each for each in layer.observed.calls() if _evicts(each.heads, reach)), MOST_SEQUENCES
    ):
        source = replace(call.heads, reach=Reach(own) if own else None)
        samples = Samples.of(source, reach, None if regrouped else first)
        if regrouped:
            heads = _seen(heads_of(weights, call), reach, first)
            samples = _regrouped(samples, heads, old, weights, new.head_groups)
        parts.append(samples)
    zeros = torch.zeros(weights.q.shape[:2], device=device)
    unused = Summary(zeros[:, 0] + UNUSED_LOGIT, zeros[:, 0].clone(), zeros)
    summary = fit_summary(Samples.joined(parts)) if parts else unused
    return _with_first(summary, first) if first else summary


def _regrouped(
    samples: Samples, heads: Heads, old: AttentionWeights, new: AttentionWeights, groups: list[list[int]]
) -> Samples:
    """Shared keys are fitted only within the window, so the goal is still the source's output."""
    assert heads.reach is not None
    order = torch.arange(len(old.q), device=old.q.device).view(old.kv_heads, -1)
    order = (order[[head for group in groups for head in group]] if groups else order).flatten()
    metric = new.output_metric()
    metric.diagonal(dim1=1, dim2=2).add_(1e-4 * metric.diagonal(dim1=1, dim2=2).mean() + 1e-20)
    change = torch.linalg.solve(metric, torch.einsum("nhd,nhe->hde", new.o, old.o[:, order]))
    seen = _attended(heads, _rows(heads, heads.reach))
    return Samples(samples.log_evicted, samples.evicted_odds[order], *seen, samples.wanted[order] @ change.mT)
