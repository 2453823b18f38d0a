"""Translate between a family's stored attention tensors and AttentionWeights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.weights import AttentionWeights, HeadNorm, pairs_as_halves
from surgery.modeling.softmax_shape import SINK_LOGITS, SoftmaxShape


def unpack(tensors: Mapping[str, Tensor], architecture: Architecture, layer: int) -> AttentionWeights:
    shape = cast(SoftmaxShape, architecture.shapes[layer])
    packing, prefix = architecture.packing, architecture.attention_prefix(layer)

    def weight(module: str) -> Tensor:
        stored = tensors[f"{prefix}{module}.weight"]
        return stored.T if packing.transposed else stored

    def heads(module: str) -> Tensor:
        rows, bias = weight(module), tensors.get(f"{prefix}{module}.bias")
        rows = rows if bias is None else torch.cat([rows, bias[:, None]], dim=1)
        return rows.unflatten(0, (-1, architecture.head_dim))

    def norm(part: str) -> HeadNorm | None:
        if (norms := architecture.head_norms) is None:
            return None
        stored = [tensors[prefix + name] for name in shape.norm_sizes(architecture, part)]
        bias = stored.pop()[None] if norms.bias else None
        gain = torch.cat(stored).view(-1, architecture.head_dim)
        return HeadNorm(
            gain.float() + offset if (offset := architecture.family.norm_gain_offset) else gain,
            bias,
            shared=norms.layout == "shared",
            centred=norms.centred,
            across_heads=norms.layout == "full_width",
            epsilon=architecture.setting(norms.epsilon),
        )

    if len(packing.qkv) == 3:
        q, k, v = map(heads, packing.qkv)
    elif packing.fused_order == "by_head":
        q, k, v = heads(packing.qkv[0]).unflatten(0, (-1, 3)).unbind(dim=1)
    else:
        q, k, v = heads(packing.qkv[0]).split(shape.head_counts)
    o = weight(packing.output).unflatten(1, (-1, architecture.head_dim))
    o_bias, clip = tensors.get(f"{prefix}{packing.output}.bias"), architecture.feature("clip_qkv")
    weights = AttentionWeights(q, k, v, o, o_bias, norm("q"), norm("k"), clip)
    if architecture.family.sinks:
        weights = replace(weights, sinks=tensors[prefix + SINK_LOGITS])
    if architecture.family.gated:
        weights = replace(weights, q=q[0::2], gate=q[1::2])
    if architecture.family.interleaved_rotary:
        return _permuted(weights, pairs_as_halves(architecture.head_dim, architecture.rotated_dim))
    return weights


def pack(weights: AttentionWeights, architecture: Architecture, layer: int) -> dict[str, Tensor]:
    """For a converted `architecture`, whose weights are never transposed or fused by head."""
    packing, shape = architecture.packing, cast(SoftmaxShape, architecture.shapes[layer])
    if architecture.family.interleaved_rotary:
        weights = _permuted(
            weights, pairs_as_halves(architecture.head_dim, architecture.rotated_dim).argsort()
        )
    tensors = {f"{packing.output}.weight": weights.o.flatten(1)}
    if weights.o_bias is not None:
        tensors[f"{packing.output}.bias"] = weights.o_bias
    if weights.sinks is not None:
        tensors[SINK_LOGITS] = weights.sinks
    q = weights.q if weights.gate is None else torch.stack([weights.q, weights.gate], dim=1).flatten(0, 1)
    parts = [q, weights.k, weights.v]
    for module, heads in zip(
        packing.qkv, parts if len(packing.qkv) == 3 else [torch.cat(parts)], strict=True
    ):
        rows = heads.flatten(0, 1)
        tensors[f"{module}.weight"] = rows[:, : weights.hidden]
        if rows.shape[1] > weights.hidden:
            tensors[f"{module}.bias"] = rows[:, -1]
    for part, norm in (("q", weights.q_norm), ("k", weights.k_norm)):
        if norm is not None:
            shapes = shape.norm_sizes(architecture, part)
            gain = norm.gain - (architecture.family.norm_gain_offset or 0)
            values = (gain if norm.bias is None else torch.cat([gain, norm.bias])).chunk(len(shapes))
            tensors |= {name: t.reshape(shapes[name]) for name, t in zip(shapes, values, strict=True)}
    return {architecture.attention_prefix(layer) + name: tensor for name, tensor in tensors.items()}


def _permuted(weights: AttentionWeights, order: Tensor) -> AttentionWeights:
    """The same attention, with the dimensions of queries and keys in another order."""
    q_norm, k_norm = (n and replace(n, gain=n.gain[:, order]) for n in (weights.q_norm, weights.k_norm))
    return replace(weights, q=weights.q[:, order], k=weights.k[:, order], q_norm=q_norm, k_norm=k_norm)
