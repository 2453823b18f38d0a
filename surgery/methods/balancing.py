"""Rescale keys and values so that rounding them costs least. Without rounding, nothing changes.

Rounding adds noise of one size to every dimension of a head, in proportion to the head's length. The error
is then the product of two sums: of what is cached, and of how strongly it is read. That is least when the two
are equal in every direction, which is SmoothQuant's idea (Xiao et al., 2022).
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import power, regularised
from surgery.methods.layer import Layer, Replacement
from surgery.methods.statistics import Moments


def balanced(new: Replacement, layer: Layer) -> Replacement:
    """A latent is balanced by its own fit."""
    if not isinstance(weights := new.attention, AttentionWeights) or weights.clip is not None:
        return new
    seen = layer.observed
    calls = seen.calls()
    first = next(calls)
    found = Moments.of(call.inputs[1:] for call in itertools.chain([first], calls))
    weights = weights.to(seen.runtime.solver).to(torch.float64)
    extra = weights.q.shape[2] - weights.hidden
    mean = F.pad(found.mean, (0, extra), value=1)
    moment = (F.pad(found.covariance, (0, extra) * 2) + mean.outer(mean)).to(weights.q.device).double()
    beside = dict(new.beside)
    if weights.gate is None:  # which acts on each dimension
        weights, change = _values(weights, moment)
        for name in beside.keys() & {"summary_values", "first_values"}:
            beside[name] = (change @ beside[name].to(change)[..., None])[..., 0]
    if weights.k_norm is None:  # a norm would undo it
        tables = first.heads.position_embeddings
        weights, scale = _keys(weights, moment, tables[0].shape[-1] // 2 if tables else 0)
        if "first_keys" in beside:
            beside["first_keys"] = beside["first_keys"].to(scale) * scale
    return replace(new, attention=weights, beside=beside)


def _keys(weights: AttentionWeights, moment: Tensor, pairs: int) -> tuple[AttentionWeights, Tensor]:
    """Also gives each query head's factors. RoPE commutes only with one for both dimensions of a pair."""

    def energy(rows: Tensor) -> Tensor:
        each = ((rows @ moment) * rows).sum(dim=2).unflatten(0, (weights.kv_heads, -1)).mean(dim=1)
        each[:, : 2 * pairs] = ((each[:, :pairs] + each[:, pairs : 2 * pairs]) / 2).repeat(1, 2)
        return each + 1e-6 * each.mean() + 1e-60

    scale = (energy(weights.q) / energy(weights.k)) ** 0.25
    scale = (scale / scale.log().mean(dim=1, keepdim=True).exp())[..., None]
    by_reader = scale.repeat_interleave(len(weights.q) // weights.kv_heads, dim=0)
    return replace(weights, q=weights.q / by_reader, k=weights.k * scale), by_reader[..., 0]


def _values(weights: AttentionWeights, moment: Tensor) -> tuple[AttentionWeights, Tensor]:
    """Also gives the change of basis in each query head's values."""
    cached = regularised(weights.v @ moment @ weights.v.mT, 1e-4)
    read = regularised(weights.output_metric().unflatten(0, (weights.kv_heads, -1)).sum(dim=1), 1e-4)
    root, inverse_root = power(cached, 0.5), power(cached, -0.5)
    change = power(inverse_root @ power(root @ read @ root, 0.5) @ inverse_root, 0.5)
    change = change * (weights.v.norm(dim=(1, 2)) / (change @ weights.v).norm(dim=(1, 2)))[:, None, None]
    by_reader = change.repeat_interleave(len(weights.q) // weights.kv_heads, dim=0)
    o = torch.einsum("nhd,hde->nhe", weights.o, torch.linalg.inv(by_reader))
    return replace(weights, v=change @ weights.v, o=o), by_reader
