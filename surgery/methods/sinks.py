"""Move a layer's attention sink out of its first token, into a logit. docs/methods/windows.md says why."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.inference.call import Attend, Heads, attention_from, frequencies_of
from surgery.methods.layer import Observations
from surgery.methods.sampled_queries import heads_of
from surgery.methods.statistics import Moments
from surgery.modeling.grouped_attention import rotate
from surgery.modeling.window_kernel import Reach

SAMPLED_QUERIES, MOST_SEQUENCES = 192, 6
FIRST_QUERY = 4  # before it, the sink is still forming
TYPICAL_DISTANCE = 1 / 4  # of the window
RIDGE, FIRST_TOKEN_SHARE = 1e-3, 0.01


@dataclass(frozen=True)
class SinkFit:
    logits: Tensor  # [query_heads]
    key_bias: Tensor  # [kv_heads, head_dim], before RoPE


def fit_sink(sequences: Iterable[Heads], window: int, biased: bool = True) -> SinkFit:
    """Regress each head's logit on the first token against its query, where that attention matters.

    Lowering every key by the slope is the same as raising the sink by it, in dimensions that hardly rotate.
    """
    samples = [_sampled(heads, window) for heads in itertools.islice(sequences, MOST_SEQUENCES)]
    query, target, weight = (
        torch.cat(part, dim=1).cpu().double() for part in list(zip(*samples, strict=True))[:3]
    )
    groups, frequencies = samples[0][3:]
    means = [
        (each * weight).sum(dim=1, keepdim=True) / weight.sum(dim=1, keepdim=True) for each in (query, target)
    ]
    inputs, wanted, counted, whole = (
        each.unflatten(0, (groups, -1)).flatten(1, 2)
        for each in (query - means[0], target - means[1], weight, query)
    )
    gram = inputs.mT @ (counted * inputs)
    # A bias on a dimension that rotates also changes the logits within the window, by this much.
    by_dimension = F.pad(frequencies.cpu().repeat(2), (0, query.shape[2] - 2 * len(frequencies)))
    angles = by_dimension * window * TYPICAL_DISTANCE
    energy = (counted * whole.square()).sum(dim=1)
    ridge = RIDGE * gram.diagonal(dim1=1, dim2=2).mean(dim=1, keepdim=True)
    penalty = angles.square() * energy + ridge + 1e-12
    slope = torch.linalg.solve(gram + penalty.diag_embed(), inputs.mT @ (counted * wanted))
    slope = slope if biased else torch.zeros_like(slope)
    logits = means[1] - means[0] @ slope.repeat_interleave(len(query) // groups, dim=0)
    return SinkFit(logits.flatten().float(), -slope[..., 0].float())


def _sampled(heads: Heads, window: int) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Scaled queries before RoPE, their logits on the first token, and the weight of an error in each."""
    tokens, device = heads.key.shape[2], heads.key.device
    low = min(FIRST_QUERY, tokens - 1)
    spans = (
        torch.linspace(low, high - 1, SAMPLED_QUERIES // 2)
        for high in (min(max(window, low + 1), tokens), tokens)
    )
    rows = torch.cat(list(spans)).long().to(device)
    query, key = heads.query[:, :, rows].float() * heads.scaling, heads.key[0].float()
    logits = (query[0].reshape(len(key), -1, key.shape[2]) @ key.mT).view(query.shape[1], len(rows), tokens)
    logits = logits if heads.cap is None else (logits / heads.cap).tanh() * heads.cap
    target = logits[..., :1].clone()
    share = attention_from(logits, replace(heads, reach=Reach(window, 1)).visible(rows), None)[..., :1]
    frequencies = torch.zeros(0)
    if tables := heads.position_embeddings:
        query, frequencies = rotate(query, tables[0][:, rows], -tables[1][:, rows]), frequencies_of(tables)
    return query[0], target, share * (1 - share) + 1e-3, len(key), frequencies


def sink_stand_in(window: int, heads: Heads) -> Attend:
    """The fitted layer, but with its first token found by its place."""
    fit = fit_sink([heads], window)
    logits, bias = fit.logits.to(heads.key.device), fit.key_bias.to(heads.key.device)[None, :, None]
    rest = heads.value[:, :, :1].float()
    key, tables = heads.key.float(), heads.position_embeddings
    average = (rotate(key, tables[0], -tables[1]) if tables else key).mean(dim=2, keepdim=True)

    def attend(heads: Heads) -> Tensor:
        offset, tables = bias.expand(-1, -1, heads.key.shape[2], -1), heads.position_embeddings
        key = torch.cat([average.expand(len(heads.key), -1, -1, -1), heads.key[:, :, 1:]], dim=2)
        key = key + (rotate(offset, *tables) if tables else offset)
        mixed = replace(heads, key=key, value=(heads.value - rest).to(heads.value)).attended(
            Reach(window, 0, logits)
        )
        return (mixed + rest[0, :, 0].repeat_interleave(len(logits) // rest.shape[1], dim=0)).to(
            heads.value.dtype
        )

    return attend


def with_sink_logits(
    weights: AttentionWeights, observed: Observations, window: int
) -> tuple[AttentionWeights, Tensor]:
    """The weights, with biases, and the logits."""
    if weights.q.shape[2] == weights.hidden:
        q, k, v = (F.pad(part, (0, 1)) for part in (weights.q, weights.k, weights.v))
        weights = replace(weights, q=q, k=k, v=v)
    # A norm on the keys would undo a bias before it.
    fit = fit_sink(
        (heads_of(weights, call) for call in observed.calls()), window, biased=weights.k_norm is None
    )

    later = Moments.of(example.inputs[:, 1:].flatten(0, 1) for example in observed.examples.of("fit"))
    first = Moments.of(example.inputs[:, 0] for example in observed.examples.of("fit", "prefix"))
    anchors = F.pad(torch.stack([later.mean, first.mean]), (0, 1), value=1)
    # The detector is 1 on first tokens and 0 on the rest. Along it, the first key becomes an average one.
    moment = F.pad(later.covariance + FIRST_TOKEN_SHARE * first.covariance, (0, 1, 0, 1))
    moment += anchors[0].outer(anchors[0]) + FIRST_TOKEN_SHARE * anchors[1].outer(anchors[1])
    moment.diagonal().add_(1e-5 * moment.diagonal().mean())
    detector = torch.linalg.solve(moment, FIRST_TOKEN_SHARE * anchors[1])
    k = weights.k + (weights.k @ (anchors[0] - anchors[1]))[..., None] * detector
    k[..., -1] += fit.key_bias.to(k)

    # A sink logit has the value 0, so values are measured from the first token's, which O then adds back.
    rest, v = weights.v @ anchors[1], weights.v.clone()
    v[..., -1] -= rest
    restored = weights.o.flatten(1) @ rest.repeat_interleave(len(weights.q) // len(rest), dim=0).flatten()
    return replace(
        weights, k=k, v=v, o_bias=restored + (0 if weights.o_bias is None else weights.o_bias)
    ), fit.logits
