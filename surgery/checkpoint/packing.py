"""Translate between a family's attention tensors and the one layout."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor

from surgery.architecture import Architecture
from surgery.attention import AttentionWeights


def stored_shapes(architecture: Architecture, layer: int) -> dict[str, tuple[int, ...]]:
    """The name and shape of every attention tensor that the config calls for."""
    packing, hidden = architecture.packing, architecture.hidden
    if linear := architecture.linear.get(layer):
        prefix = architecture.attention_prefix(layer)
        return {prefix + name: shape for name, shape in linear.tensor_shapes(hidden).items()}
    widths = [heads * architecture.head_dim for heads in _head_counts(architecture)]
    qkv_widths = widths if len(packing.qkv) == 3 else [sum(widths)]
    modules = [
        (module, width, hidden, "q" in architecture.biases)
        for module, width in zip(packing.qkv, qkv_widths, strict=True)
    ]
    modules.append((packing.output, hidden, widths[0], "o" in architecture.biases))
    shapes: dict[str, tuple[int, ...]] = {}
    for module, outputs, inputs, has_bias in modules:
        name = architecture.attention_prefix(layer) + module
        shapes[f"{name}.weight"] = (inputs, outputs) if packing.transposed else (outputs, inputs)
        if has_bias:
            shapes[f"{name}.bias"] = (outputs,)
    return shapes


def attention_parameters(architecture: Architecture) -> int:
    layers = range(architecture.layers)
    return sum(prod(shape) for layer in layers for shape in stored_shapes(architecture, layer).values())


def unpack(tensors: Mapping[str, Tensor], architecture: Architecture, layer: int) -> AttentionWeights:
    packing, prefix = architecture.packing, architecture.attention_prefix(layer)

    def weight(module: str) -> Tensor:
        stored = tensors[f"{prefix}{module}.weight"]
        return stored.T if packing.transposed else stored

    def heads(module: str) -> Tensor:
        rows, bias = weight(module), tensors.get(f"{prefix}{module}.bias")
        rows = rows if bias is None else torch.cat([rows, bias[:, None]], dim=1)
        return rows.unflatten(0, (-1, architecture.head_dim))

    if len(packing.qkv) == 3:
        q, k, v = map(heads, packing.qkv)
    elif packing.fused_order == "by_head":
        q, k, v = heads(packing.qkv[0]).unflatten(0, (-1, 3)).unbind(dim=1)
    else:
        q, k, v = heads(packing.qkv[0]).split(_head_counts(architecture))
    o = weight(packing.output).unflatten(1, (-1, architecture.head_dim))
    return AttentionWeights(q, k, v, o, tensors.get(f"{prefix}{packing.output}.bias"))


def pack(weights: AttentionWeights, prefix: str = "") -> dict[str, Tensor]:
    """Tensors for a module with separate q_proj, k_proj, v_proj and o_proj, which every output has."""
    tensors = {"o_proj.weight": weights.o.flatten(1)}
    if weights.o_bias is not None:
        tensors["o_proj.bias"] = weights.o_bias
    for module, heads in (("q_proj", weights.q), ("k_proj", weights.k), ("v_proj", weights.v)):
        rows = heads.flatten(0, 1)
        tensors[f"{module}.weight"] = rows[:, : weights.hidden]
        if rows.shape[1] > weights.hidden:
            tensors[f"{module}.bias"] = rows[:, -1]
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _head_counts(architecture: Architecture) -> list[int]:
    return [architecture.query_heads, architecture.kv_heads, architecture.kv_heads]
