"""Translate between a family's attention tensors and the one layout."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.weights import AttentionWeights, HeadNorm
from surgery.modeling.latent_shape import BUFFERS

Shapes = dict[str, tuple[int, ...]]


def stored_shapes(architecture: Architecture, layer: int) -> Shapes:
    """The name and shape of every attention tensor that the config calls for."""
    if own := architecture.linear.get(layer) or architecture.latent:
        shapes = own.tensor_shapes(architecture.hidden)
    else:
        shapes = _projection_shapes(architecture) | norm_shapes(architecture, "q")
        shapes |= norm_shapes(architecture, "k")
    return {architecture.attention_prefix(layer) + name: shape for name, shape in shapes.items()}


def attention_parameters(architecture: Architecture) -> int:
    shapes = (
        pair for layer in range(architecture.layers) for pair in stored_shapes(architecture, layer).items()
    )
    return sum(prod(shape) for name, shape in shapes if not name.endswith(BUFFERS))


def _projection_shapes(architecture: Architecture) -> Shapes:
    packing, hidden = architecture.packing, architecture.hidden
    widths = [heads * architecture.head_dim for heads in _head_counts(architecture)]
    qkv_widths = widths if len(packing.qkv) == 3 else [sum(widths)]
    modules = [
        (module, width, hidden, "q" in architecture.biases)
        for module, width in zip(packing.qkv, qkv_widths, strict=True)
    ]
    modules.append((packing.output, hidden, widths[0], "o" in architecture.biases))
    shapes: Shapes = {}
    for module, outputs, inputs, has_bias in modules:
        shapes[f"{module}.weight"] = (inputs, outputs) if packing.transposed else (outputs, inputs)
        if has_bias:
            shapes[f"{module}.bias"] = (outputs,)
    return shapes


def norm_shapes(architecture: Architecture, part: str) -> Shapes:
    """Of the norm on "q" or "k", by their names in the attention module. Gains come first, in head order."""
    if (norms := architecture.head_norms) is None:
        return {}
    place = "qk".index(part)
    module, heads, size = norms.modules[place], _head_counts(architecture)[place], architecture.head_dim
    if norms.layout == "modules":
        return {f"{module}.{head}.weight": (size,) for head in range(heads)}
    shape = {"shared": (size,), "full_width": (heads * size,), "rows": (heads, size)}[norms.layout]
    return {f"{module}.{kind}": shape for kind in ["weight"] + ["bias"] * norms.bias}


def unpack(tensors: Mapping[str, Tensor], architecture: Architecture, layer: int) -> AttentionWeights:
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
        stored = [tensors[prefix + name] for name in norm_shapes(architecture, part)]
        bias = stored.pop()[None] if norms.bias else None
        return HeadNorm(
            torch.cat(stored).view(-1, architecture.head_dim),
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
        q, k, v = heads(packing.qkv[0]).split(_head_counts(architecture))
    o = weight(packing.output).unflatten(1, (-1, architecture.head_dim))
    o_bias, clip = tensors.get(f"{prefix}{packing.output}.bias"), architecture.feature("clip_qkv")
    weights = AttentionWeights(q, k, v, o, o_bias, norm("q"), norm("k"), clip)
    if architecture.family.interleaved_rotary:
        return _permuted(weights, pairs_as_halves(architecture.head_dim))
    return weights


def pack(weights: AttentionWeights, architecture: Architecture, layer: int) -> dict[str, Tensor]:
    """For a converted `architecture`, whose weights are never transposed or fused by head."""
    packing = architecture.packing
    if architecture.family.interleaved_rotary:
        weights = _permuted(weights, pairs_as_halves(architecture.head_dim).argsort())
    tensors = {f"{packing.output}.weight": weights.o.flatten(1)}
    if weights.o_bias is not None:
        tensors[f"{packing.output}.bias"] = weights.o_bias
    parts = [weights.q, weights.k, weights.v]
    for module, heads in zip(
        packing.qkv, parts if len(packing.qkv) == 3 else [torch.cat(parts)], strict=True
    ):
        rows = heads.flatten(0, 1)
        tensors[f"{module}.weight"] = rows[:, : weights.hidden]
        if rows.shape[1] > weights.hidden:
            tensors[f"{module}.bias"] = rows[:, -1]
    for part, norm in (("q", weights.q_norm), ("k", weights.k_norm)):
        if norm is not None:
            shapes = norm_shapes(architecture, part)
            values = (norm.gain if norm.bias is None else torch.cat([norm.gain, norm.bias])).chunk(
                len(shapes)
            )
            tensors |= {name: t.reshape(shapes[name]) for name, t in zip(shapes, values, strict=True)}
    return {architecture.attention_prefix(layer) + name: tensor for name, tensor in tensors.items()}


def pairs_as_halves(size: int) -> Tensor:
    """The order that moves each pair of neighbours to i and i + half."""
    return torch.arange(size).view(-1, 2).T.flatten()


def _permuted(weights: AttentionWeights, order: Tensor) -> AttentionWeights:
    """The same attention, with the dimensions of queries and keys in another order."""
    q_norm, k_norm = (n and replace(n, gain=n.gain[:, order]) for n in (weights.q_norm, weights.k_norm))
    return replace(weights, q=weights.q[:, order], k=weights.k[:, order], q_norm=q_norm, k_norm=k_norm)


def _head_counts(architecture: Architecture) -> list[int]:
    return [architecture.query_heads, architecture.kv_heads, architecture.kv_heads]
