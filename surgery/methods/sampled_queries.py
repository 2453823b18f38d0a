"""Run new attention weights on sampled queries, to measure errors that second moments do not predict."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights, project
from surgery.inference.call import AttentionCall, Heads, attention_from
from surgery.modeling.grouped_attention import rotate

MEASURED_SEQUENCES = 4
MEASURED_QUERIES = 128


def rotated_heads(
    weights: AttentionWeights,
    part: str,
    inputs: Tensor,
    tables: tuple[Tensor, Tensor] | None,
    rows: Tensor | slice = slice(None),
) -> Tensor:
    """[heads, rows, head_dim]: one sequence's queries or keys, after any RoPE."""
    heads = weights.projected(part, inputs[rows])
    return heads if tables is None else rotate(heads[None], *(table[:, rows] for table in tables))[0]


def heads_of(weights: AttentionWeights, call: AttentionCall) -> Heads:
    """Those that `weights` give on the call's inputs. They may have been regrouped."""
    inputs = F.pad(call.inputs, (0, weights.q.shape[2] - weights.hidden), value=1)
    query, key = (rotated_heads(weights, part, inputs, call.heads.position_embeddings)[None] for part in "qk")
    value = weights.projected("v", inputs)[None]
    return replace(call.heads, query=query, key=key, value=value, sinks=weights.sinks)


@dataclass(frozen=True)
class Sample:
    """Some of one sequence's queries, in random order, and the source's attention output for them."""

    inputs: Tensor  # [tokens, inputs]
    values: Tensor  # [kv_heads, tokens, head_dim]
    position_embeddings: tuple[Tensor, Tensor] | None
    scaling: Tensor  # [queries, 1], of their logits
    cap: float | None
    rows: Tensor  # [queries]
    visible: Tensor  # [queries, tokens]
    scale: Tensor  # [queries, 1]: the factor by which each one's error counts
    mixed: Tensor  # [query_heads, queries, head_dim]
    # [tokens, width], rotated. Each query starts with a part that reads it, and no other key rotates.
    shared_key: Tensor | None = None

    def first(self, count: int) -> "Sample":
        rows = self.rows[:count]
        visible = self.visible[:count]
        scale = self.scale[:count]
        mixed = self.mixed[:, :count]
        scaling = self.scaling[:count]
        return replace(self, rows=rows, visible=visible, scale=scale, mixed=mixed, scaling=scaling)

    def attention(self, weights: AttentionWeights) -> Tensor:
        """[kv_heads, query heads of each x queries, tokens]."""
        query = rotated_heads(weights, "q", self.inputs, self.position_embeddings, self.rows)
        query, shared = query * self.scaling, self.shared_key
        key = rotated_heads(weights, "k", self.inputs, self.position_embeddings if shared is None else None)
        logits = query[..., -weights.head_dim :].reshape(len(key), -1, weights.head_dim) @ key.mT
        if shared is not None:
            logits.flatten(0, 1).addmm_(query[..., : shared.shape[1]].flatten(0, 1), shared.T)
        return attention_from(
            logits.view(-1, *self.visible.shape), self.visible, self.cap, weights.sinks
        ).view_as(logits)


@dataclass(frozen=True)
class Errors:
    """Mean squared errors of the attention's output."""

    total: float
    from_keys: Tensor  # [query_heads]: each head's error from its new keys alone


@dataclass(frozen=True)
class SampledQueries:
    """Throughout, query head i of the new `weights` stands for the source's head order[i]."""

    source: AttentionWeights
    samples: list[Sample]

    @property
    def rotary_gain(self) -> float:
        """What RoPE also multiplies queries and keys by, under some kinds of scaling."""
        tables = self.samples[0].position_embeddings
        return 1.0 if tables is None else tables[0][0, 0, 0].item()

    def with_shared_key(self, rows: Tensor, places: Tensor) -> "SampledQueries":
        """For heads that share one rotary key, [width, inputs], with these of the source's frequencies."""

        def sharing(sample: Sample) -> Sample:
            if sample.position_embeddings is None:
                return sample
            cos, sin = (t[..., places.repeat(2).to(t.device)] for t in sample.position_embeddings)
            key = rotate(F.linear(sample.inputs, rows.to(sample.inputs))[None, None], cos, sin)[0, 0]
            return replace(sample, position_embeddings=(cos, sin), shared_key=key)

        return replace(self, samples=list(map(sharing, self.samples)))

    def reaches_clip(self) -> bool:
        clip = self.source.clip
        projections = (self.source.projected(part, each.inputs) for each in self.samples for part in "qkv")
        return clip is not None and any(heads.abs().max() >= clip for heads in projections)

    def errors(self, weights: AttentionWeights, order: Tensor) -> Errors:
        source, solver = self.source, weights.q.device
        weights = weights.to(torch.float32).to(source.q.device)
        own_values = order // (len(source.q) // source.kv_heads)
        total, drifts = 0.0, []
        for sample in self._measured():
            attention = sample.attention(weights)
            by_head = attention.view(-1, *sample.visible.shape)
            drifts.append((by_head @ sample.values[own_values].float() - sample.mixed[order]) * sample.scale)
            mixed = (attention @ weights.projected("v", sample.inputs)).view_as(sample.mixed)
            error = _output(weights, mixed) - _output(source, sample.mixed)
            total += (error * sample.scale).square().sum().item()
        drift = torch.cat(drifts, dim=1)
        from_keys = ((drift @ source.output_metric()[order]) * drift).sum(dim=2).mean(dim=1)
        return Errors(total / drift.shape[1], from_keys.to(solver).double())

    def _measured(self) -> list[Sample]:
        return [whole.first(MEASURED_QUERIES) for whole in self.samples[:MEASURED_SEQUENCES]]

    def moments(self, weights: AttentionWeights, order: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each head attends by `weights` over its group's `features`, [kv_heads or 1, width, inputs].

        With f what it gathers, followed by a 1, and y the source head's own result: E[f fᵀ] and E[y fᵀ].
        """
        device, solver = self.source.q.device, weights.q.device
        weights, features = weights.to(torch.float32).to(device), features.float().to(device)
        width = features.shape[1] + 1
        own = features.new_zeros(len(order), width, width)
        cross = features.new_zeros(len(order), self.source.head_dim, width)
        for sample in self.samples:
            gathered = sample.attention(weights) @ project(sample.inputs, features)
            gathered = F.pad(gathered.view(len(order), len(sample.rows), -1), (0, 1), value=1) * sample.scale
            share = 1 / (len(sample.rows) * len(self.samples))
            own.baddbmm_(gathered.mT, gathered, alpha=share)
            cross.baddbmm_((sample.mixed[order] * sample.scale).mT, gathered, alpha=share)
        return own.to(solver).double(), cross.to(solver).double()


def _output(weights: AttentionWeights, mixed: Tensor) -> Tensor:
    return F.linear(mixed.transpose(0, 1).flatten(1), weights.o.flatten(1), weights.o_bias)
