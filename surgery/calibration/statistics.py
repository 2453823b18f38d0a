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

from surgery.attention import AttentionWeights
from surgery.calibration.blocks import AttentionCall

QUERIES_PER_WINDOW = 128
X = {"stretch": 0.0, "qw": 0.5, "kmix": 0.0, "vmix": 0.0, "cdamp": 1e-4}


@dataclass(frozen=True)
class AttentionStatistics:
    """A window's first token is kept apart throughout: most heads rest their attention on it."""

    anchors: Tensor  # [2, inputs]: the mean input of later tokens, and of first tokens
    anchor_shares: Tensor  # [query_heads, 2]: the mean attention that each kind gets
    key_covariance: Tensor  # [inputs, inputs]
    value_covariance: Tensor  # [inputs, inputs]
    value_energy: Tensor  # [query_heads]: the share of each head's value variance that survives attention
    query_moment: Tensor  # [query_heads, head_dim, head_dim], before RoPE, weighted by sensitivity
    # With r(Δ) the unit complex numbers by which RoPE turns each dimension of a key Δ tokens back:
    distance_kernel: (
        Tensor  # [query_heads, head_dim, head_dim]: the sum of sensitivity² r rᴴ over later tokens
    )
    anchor_kernel: Tensor  # [query_heads, 2 head_dim, 2 head_dim]: the same for what all keys have in common
    rotary_pairs: int

    def exact(self, device: torch.device) -> "AttentionStatistics":
        """In double precision, for solving."""
        tensors: dict[str, Any] = {name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(
            self, **{name: t.to(torch.promote_types(t.dtype, torch.float64)) for name, t in tensors.items()}
        )

    def reordered(self, query_heads: Tensor) -> "AttentionStatistics":
        per_head = "anchor_shares", "value_energy", "query_moment", "distance_kernel", "anchor_kernel"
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


class Observer:
    """Accumulates, from a sample of each window's queries, where a layer's attention matters."""

    def __init__(
        self, weights: AttentionWeights, later: Moments, first: Moments, frequencies: Tensor, positions: int
    ) -> None:
        self._weights, self._later, self._first = weights, later, first
        self._frequencies, self._positions = frequencies, positions
        self._sums: dict[str, Tensor] = {}
        self._queries = 0

    def add(self, call: AttentionCall, scale: Tensor, generator: torch.Generator) -> None:
        """`scale` is [tokens]: the factor by which each token's error counts."""
        weights, device = self._weights, call.inputs.device
        heads, length, _ = call.query.shape
        rows = (1 + torch.randperm(length - 1, generator=generator)[:QUERIES_PER_WINDOW]).to(device)
        directions = torch.randn(len(rows), weights.hidden, generator=generator).to(device)
        scale = scale[rows, None]
        key, value = (
            t.float().repeat_interleave(heads // weights.kv_heads, dim=0) for t in (call.key, call.value)
        )

        distance = rows[:, None] - torch.arange(length, device=device)  # [queries, tokens]
        visible = distance >= 0 if call.visible is None else call.visible[rows]
        logits = (call.query[:, rows].float() * call.scaling) @ key.mT
        attention = logits.masked_fill_(~visible, -torch.inf).softmax(dim=-1)  # [heads, queries, tokens]
        mixed = attention @ value
        read = torch.einsum("qn,nhd->hqd", directions * scale * call.scaling, weights.o)
        sensitivity = (read @ value.mT).sub_((read * mixed).sum(dim=-1, keepdim=True)).mul_(attention)

        self._queries += len(rows)
        self._add_queries(call.inputs[rows], sensitivity)
        self._add_distances(sensitivity, distance, rows)
        self._add_values(attention[..., :1], mixed, scale)
        if X["kmix"]:
            probes = (sensitivity[..., 1:] @ (call.inputs[1:] - self._later.mean)) + sensitivity[..., :1] * (
                call.inputs[0] - self._first.mean
            )
            size = (self._with_bias(call.inputs[rows]) @ weights.q.mT).norm(dim=-1, keepdim=True)
            probes = (probes * size).flatten(0, 1)
            self._accumulate(kprobe=probes.T @ probes)
        if X["vmix"]:
            probes = (attention[..., 1:] @ (call.inputs[1:] - self._later.mean)) + attention[..., :1] * (
                call.inputs[0] - self._first.mean
            )
            probes = (probes * scale * weights.o.square().sum(dim=(0, 2)).sqrt()[:, None, None]).flatten(0, 1)
            self._accumulate(vprobe=probes.T @ probes)

    def _add_queries(self, inputs: Tensor, sensitivity: Tensor) -> None:
        queries = self._with_bias(inputs) @ self._weights.q.mT  # [heads, queries, head_dim]
        importance = torch.linalg.vector_norm(sensitivity, dim=-1, keepdim=True).square()
        self._accumulate(
            query_moment=(queries * importance).mT @ queries,
            importance=importance.sum(dim=(1, 2)),
            first_importance=sensitivity[..., 0].square().sum(dim=1),
        )

    def _add_distances(self, sensitivity: Tensor, distance: Tensor, rows: Tensor) -> None:
        # Key s of query t lies t - s back, so `distance` also maps a distance to its key.
        by_distance = sensitivity.gather(2, distance.clamp(min=0).expand_as(sensitivity)).mul_(distance > 0)
        self._accumulate(by_distance=by_distance.square().sum(dim=1))
        for share, turns in self._turns(distance.shape[1]):
            later = torch.complex(by_distance @ turns.real, by_distance @ turns.imag)
            common = torch.cat([later, sensitivity[..., :1] * turns[rows]], dim=-1)
            self._accumulate(anchor_kernel=share * common.mT @ common.conj())

    def _add_values(self, on_first: Tensor, mixed: Tensor, scale: Tensor) -> None:
        weights = self._weights
        shares = torch.cat([1 - on_first, on_first], dim=-1)  # [heads, queries, 2]
        anchors = (self._anchors() @ weights.v.mT).repeat_interleave(len(mixed) // weights.kv_heads, dim=0)
        varying, shares = (mixed - shares @ anchors) * scale, shares * scale
        self._accumulate(
            value_moment=varying.mT @ varying,
            share_moment=shares.mT @ shares,
            share_sum=(shares * scale).sum(dim=1),
            mass=scale.square().sum(),
        )

    def _turns(self, length: int) -> list[tuple[float, Tensor]]:
        """r(Δ) as [distances, head_dim], at the real distances and stretched to the model's positions."""
        frequencies = torch.cat([self._frequencies, -self._frequencies])
        frequencies = F.pad(frequencies, (0, self._weights.head_dim - len(frequencies)))
        near = torch.arange(length, device=frequencies.device).float()
        start = length // 8
        far = near + (near - start).relu() * (self._positions - length) / (length - start)
        share = X["stretch"]
        return [(s, torch.exp(-1j * d.outer(frequencies))) for s, d in ((1 - share, near), (share, far)) if s]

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

        # Sensitivity is heavy-tailed, so a few queries would decide its moment. Half is every token's.
        plain = weights.q @ (later + anchors[0].outer(anchors[0])) @ weights.q.mT
        weighted = means["query_moment"] / (means["importance"][:, None, None] + tiny)
        first_share = (means["first_importance"].sum() / (means["by_distance"].sum() + tiny)).clamp(max=1)
        kernel = sum(
            share * (turns.T * means["by_distance"][:, None]) @ turns.conj()
            for share, turns in self._turns(means["by_distance"].shape[1])
        )

        read = torch.einsum("nhd,nhe->hde", weights.o, weights.o)
        energy = (read * means["value_moment"]).sum(dim=(1, 2))
        available = (weights.v @ later @ weights.v.mT).repeat_interleave(len(read) // weights.kv_heads, dim=0)
        available = (read * available).sum(dim=(1, 2))
        shares = means["share_moment"]
        on_first = shares[:, 1, 1]
        if weights.o_bias is not None:  # it will absorb whatever is constant
            shares = shares - means["share_sum"][:, :, None] * means["share_sum"][:, None] / means["mass"]
        per_energy = available / (energy.sum() + tiny)
        shares = torch.einsum("h,hab->ab", per_energy, shares)

        def mix(name, share):
            if not share:
                return later
            m = F.pad(means[name], padding)
            return (1 - share) * later + share * m * later.trace() / m.trace()

        return AttentionStatistics(
            anchors=anchors,
            anchor_shares=means["share_sum"] / means["mass"],
            key_covariance=_damped(mix("kprobe", X["kmix"]) + first_share * first),
            value_covariance=_damped(mix("vprobe", X["vmix"]) + (per_energy @ on_first).clamp(max=1) * first)
            + anchors.T @ shares @ anchors,
            value_energy=energy / (available + tiny),
            query_moment=(1 - X["qw"]) * plain + X["qw"] * weighted,
            distance_kernel=kernel,
            anchor_kernel=means["anchor_kernel"],
            rotary_pairs=len(self._frequencies),
        )


def _damped(covariance: Tensor) -> Tensor:
    """Directions that the text never took keep a little variance, so that every solve is well posed."""
    floor = X["cdamp"] * covariance.diagonal().mean() + 1e-8
    return covariance + floor * torch.eye(len(covariance), device=covariance.device)
