"""What a layer's attention does on real text, in the few moments that a closed-form fit needs.

Errors are counted at the attention's output, relative to the size of the hidden state that it is added to.
A logit's *sensitivity* is the derivative of that output, along a random direction, by the logit.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.inference.call import AttentionCall, attention_from
from surgery.methods.sampled_queries import Sample, SampledQueries, rotated_heads

SAMPLED_QUERIES = 512
DIFFERENTIATED_QUERIES = 128
LOGIT_TERMS = "distance_kernel", "anchor_kernel", "later_mass", "phase_sum", "first_mass", "first_cross"


@dataclass(frozen=True)
class AttentionStatistics:
    """First tokens have statistics of their own, since most heads use them as an attention sink."""

    anchors: Tensor  # [2, inputs]: the mean input of later tokens, and of first tokens
    anchor_shares: Tensor  # [query_heads, 2]: the mean attention that each kind gets
    input_moment: Tensor  # [inputs, inputs], of later tokens
    key_covariance: Tensor  # [inputs, inputs]
    value_covariance: Tensor  # [inputs, inputs]
    value_energy: Tensor  # [query_heads]: the share of each head's value variance that survives attention
    query_moment: Tensor  # [query_heads, head_dim, head_dim], before RoPE
    # With r(Δ) the unit complex numbers by which RoPE rotates each dimension of a key Δ tokens back:
    rope_phases: Tensor  # [distances, head_dim]: r(Δ)
    distance_kernel: Tensor  # [query_heads, head_dim, head_dim]: Σ sensitivity² r rᴴ over later tokens
    anchor_kernel: Tensor  # [query_heads, 2 head_dim, 2 head_dim]: the same for what all keys have in common
    # What those kernels would hold for an unrotated dimension, with itself and with the others:
    later_mass: Tensor  # [query_heads]
    phase_sum: Tensor  # [query_heads, head_dim]
    first_mass: Tensor  # [query_heads]
    first_cross: Tensor  # [query_heads, 2 head_dim]
    rotary_pairs: int
    sampled_queries: SampledQueries

    def exact(self, device: torch.device) -> "AttentionStatistics":
        """In double precision, for solving."""
        tensors: dict[str, Any] = {
            name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)
        }
        return replace(
            self, **{name: t.to(torch.promote_types(t.dtype, torch.float64)) for name, t in tensors.items()}
        )

    def reweighted(self, factors: Tensor) -> "AttentionStatistics":
        """Each query head's logit errors count by its factor more."""
        scaled: dict[str, Any] = {name: getattr(self, name) for name in LOGIT_TERMS}
        return replace(self, **{n: t * factors.view(-1, *[1] * (t.ndim - 1)) for n, t in scaled.items()})

    def reordered(self, query_heads: Tensor) -> "AttentionStatistics":
        per_head = "anchor_shares", "value_energy", "query_moment", *LOGIT_TERMS
        return replace(self, **{name: getattr(self, name)[query_heads] for name in per_head})


@dataclass(frozen=True)
class Moments:
    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> "Moments":
        """Of [tokens, width] batches, summed about the first one's mean to keep fp32 exact enough."""
        origin, count = None, 0
        for batch in batches:
            if origin is None:
                origin = batch.mean(dim=0)
                total, products = torch.zeros_like(origin), origin.new_zeros(len(origin), len(origin))
            shifted = batch - origin
            total += shifted.sum(dim=0)
            products.addmm_(shifted.T, shifted)
            count += len(batch)
        assert origin is not None
        offset = total / count
        return cls(origin + offset, products / count - offset.outer(offset))


def observe(
    weights: AttentionWeights,
    later: Iterable[Tensor],
    first: Iterable[Tensor],
    calls: Iterable[tuple[AttentionCall, Tensor, Tensor]],
    frequencies: Tensor,
    span: int,
    generator: torch.Generator,
) -> AttentionStatistics:
    """`later` and `first` are [sequences, tokens, hidden] inputs: their later, and their first, tokens count.

    Each call comes with its tokens' error scales, and their odds of being sampled.
    """
    moments = (
        Moments.of(each[:, 1:].flatten(0, 1) for each in later),
        Moments.of(each[:, 0] for each in first),
    )
    observer = _Observer(weights, *moments, frequencies, span)
    for call, scale, importance in calls:
        observer.add(call, scale, importance, generator)
    return observer.statistics()


class _Observer:
    """Accumulates a layer's AttentionStatistics from a sample of each sequence's queries."""

    def __init__(
        self, weights: AttentionWeights, later: Moments, first: Moments, frequencies: Tensor, span: int
    ) -> None:
        self._weights, self._later, self._first, self._frequencies = weights, later, first, frequencies
        self._phases = self._rope_phases(span)
        self._sums: dict[str, Tensor] = {}
        self._queries = 0
        self._samples: list[Sample] = []

    def add(
        self, observed: AttentionCall, scale: Tensor, importance: Tensor, generator: torch.Generator
    ) -> None:
        weights, device, call = self._weights, observed.inputs.device, observed.heads
        _, heads, length, _ = call.query.shape
        if (importance == 1).all():
            order = torch.randperm(length - 1, generator=generator)
        else:
            order = torch.multinomial(importance[1:], length - 1, generator=generator)
        rows = (1 + order[:SAMPLED_QUERIES]).to(device)
        visible = call.visible(rows)
        query = call.query[0][:, rows].float() * call.scaling
        key, value = (
            t[0].float().repeat_interleave(heads // weights.kv_heads, dim=0) for t in (call.key, call.value)
        )
        if call.cap is None and call.sinks is None:
            mixed = F.scaled_dot_product_attention(query[None], key[None], value[None], visible, scale=1.0)[0]
        else:
            mixed = attention_from(query @ key.mT, visible, call.cap, call.sinks) @ value
        inputs, tables = self._with_bias(observed.inputs), call.position_embeddings
        # Ministral 3 also scales each query by its position, so the factor is read from those that it gave.
        plain = rotated_heads(weights, "q", inputs, tables, rows)
        given, projected = (torch.linalg.vector_norm(each, dim=(0, 2))[:, None] for each in (query, plain))
        sample = Sample(
            inputs,
            call.value[0],
            tables,
            given / projected.clamp(min=1e-30),
            call.cap,
            rows,
            visible,
            scale[rows, None],
            mixed,
        )
        self._samples.append(sample)

        sample = sample.first(DIFFERENTIATED_QUERIES)
        count = len(sample.rows)
        attention = attention_from(query[:, :count] @ key.mT, sample.visible, call.cap, call.sinks)
        directions = torch.randn(count, weights.hidden, generator=generator).to(device)
        read = torch.einsum("qn,nhd->hqd", directions * sample.scale * call.scaling, weights.o)
        sensitivity = (read @ value.mT).sub_((read * sample.mixed).sum(dim=-1, keepdim=True)).mul_(attention)
        self._queries += count
        self._add_distances(sensitivity, observed.positions, sample.rows)
        whole = 1 if call.sinks is None else attention.sum(dim=-1, keepdim=True)
        self._add_values(whole - attention[..., :1], attention[..., :1], sample.mixed, sample.scale)

    def _add_distances(self, sensitivity: Tensor, positions: Tensor, rows: Tensor) -> None:
        # The rotation over a distance is the query's own, times the key's undone.
        to_later, asking = sensitivity[..., 1:], self._phases[positions[rows]]
        undone = self._phases[positions[1:]].conj_physical()
        later = torch.complex(to_later @ undone.real, to_later @ undone.imag) * asking
        common = torch.cat([later, sensitivity[..., :1] * asking], dim=-1)
        distance = (positions[rows, None] - positions[1:]).clamp(min=0).flatten()
        by_distance = sensitivity.new_zeros(len(sensitivity), len(self._phases))
        self._accumulate(
            by_distance=by_distance.index_add_(1, distance, to_later.square().flatten(1)),
            on_first=sensitivity[..., 0].square().sum(dim=1),
            anchor_kernel=common.mT @ common.conj_physical(),
            first_cross=(common * sensitivity[..., :1]).sum(dim=1),
        )

    def _add_values(self, on_later: Tensor, on_first: Tensor, mixed: Tensor, scale: Tensor) -> None:
        weights = self._weights
        shares = torch.cat([on_later, on_first], dim=-1)  # [heads, queries, 2]
        anchors = (self._anchors() @ weights.v.mT).repeat_interleave(len(mixed) // weights.kv_heads, dim=0)
        varying, shares = (mixed - shares @ anchors) * scale, shares * scale
        self._accumulate(
            value_moment=varying.mT @ varying,
            share_moment=shares.mT @ shares,
            share_sum=(shares * scale).sum(dim=1),
            mass=scale.square().sum(),
        )

    def _rope_phases(self, length: int) -> Tensor:
        """r(Δ), as [distances, head_dim]."""
        frequencies = torch.cat([self._frequencies, -self._frequencies])
        frequencies = F.pad(frequencies, (0, self._weights.head_dim - len(frequencies)))
        return torch.exp(-1j * torch.arange(length, device=frequencies.device).float().outer(frequencies))

    def _with_bias(self, inputs: Tensor) -> Tensor:
        return F.pad(inputs, (0, self._weights.q.shape[-1] - self._weights.hidden), value=1)

    def _anchors(self) -> Tensor:
        return self._with_bias(torch.stack([self._later.mean, self._first.mean]))

    def _accumulate(self, **terms: Tensor) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0) + term

    def statistics(self) -> AttentionStatistics:
        weights, anchors = self._weights, self._anchors()
        means = {name: total / self._queries for name, total in self._sums.items()}
        padding = (0, anchors.shape[1] - weights.hidden) * 2
        later, first = (F.pad(moments.covariance, padding) for moments in (self._later, self._first))
        tiny = torch.finfo(torch.float32).tiny

        first_share = (means["on_first"].sum() / (means["by_distance"].sum() + tiny)).clamp(max=1)
        covariance = _damped(later + first_share * first)

        # Large errors do not follow the derivative, so heads count by its root rather than its square.
        rope_phases, by_distance = self._phases, means["by_distance"]
        importance = by_distance.sum(dim=1)[:, None, None]
        tempering = (importance + 1e-6 * importance.mean() + tiny).rsqrt()

        read = weights.output_metric()
        energy = (read * means["value_moment"]).sum(dim=(1, 2))
        available = (weights.v @ later @ weights.v.mT).repeat_interleave(len(read) // weights.kv_heads, dim=0)
        # A text of one repeated token leaves no variance to divide by.
        available = (read * available).sum(dim=(1, 2)).maximum(energy / 100)
        # An output bias absorbs what is constant. Without one, the values must carry it.
        shares = torch.einsum("h,hab->ab", available / (energy.sum() + tiny), means["share_moment"])
        constant = anchors.T @ shares @ anchors if weights.o_bias is None else 0

        moment = later + anchors[0].outer(anchors[0])
        queries = weights.without_norms(moment).q

        return AttentionStatistics(
            anchors=anchors,
            anchor_shares=means["share_sum"] / means["mass"],
            input_moment=moment,
            key_covariance=covariance,
            value_covariance=covariance + constant,
            value_energy=energy / (available + tiny),
            query_moment=queries @ moment @ queries.mT,
            rope_phases=rope_phases,
            distance_kernel=tempering
            * torch.stack([(rope_phases.T * each) @ rope_phases.conj_physical() for each in by_distance]),
            anchor_kernel=tempering * means["anchor_kernel"],
            later_mass=(tempering * importance).flatten(),
            phase_sum=tempering[:, 0] * (by_distance.to(rope_phases) @ rope_phases),
            first_mass=tempering.flatten() * means["on_first"],
            first_cross=tempering[:, 0] * means["first_cross"],
            rotary_pairs=len(self._frequencies),
            sampled_queries=SampledQueries(weights, self._samples),
        )


def _damped(covariance: Tensor) -> Tensor:
    """Directions that the text never excites keep a little variance, so that every solve is well posed."""
    # In a wide model, the rounding of the sums could otherwise outweigh it, and leave a negative variance.
    share = max(1e-4, len(covariance) * torch.finfo(covariance.dtype).eps)
    floor = share * covariance.diagonal().mean() + 1e-8
    return covariance + floor * torch.eye(len(covariance), device=covariance.device)
