"""Rescale a latent and its rotary key so that a 4-bit cache costs least. methods/balancing.py says why."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.cache_types import GGML_BLOCK
from surgery.architecture.weights import AttentionWeights
from surgery.methods.latent.compression import Compressed
from surgery.methods.latent.rotary import TINY, SplitKeys
from surgery.methods.statistics import AttentionStatistics
from surgery.modeling.latent_shape import LatentShape

KEY_WEIGHT = 4.0  # of noise in the logits, beside that in the values


def balanced_keys(keys: SplitKeys, statistics: AttentionStatistics) -> SplitKeys:
    if not (width := len(keys.rotary)):
        return keys
    read = _head_weights(statistics) @ _energy(keys.queries[:, :width], statistics.input_moment)
    cached = _energy(keys.rotary, statistics.input_moment)
    scale = _scale(*(each.view(2, -1).mean(dim=0) for each in (read, cached))).repeat(2)[:, None]  # by pair
    queries = torch.cat([keys.queries[:, :width] / scale, keys.queries[:, width:]], dim=1)
    return replace(keys, queries=queries, rotary=keys.rotary * scale)


def balanced_latent(
    latent: Compressed, weights: AttentionWeights, statistics: AttentionStatistics, shape: LatentShape
) -> Compressed:
    """Its strong dimensions are also spread evenly over the cache's blocks."""
    by_values = statistics.value_energy @ _energy(latent.values.mT, weights.output_metric())
    by_keys = _head_weights(statistics) @ _energy(latent.keys.mT, statistics.query_moment)
    read, cached = by_values + KEY_WEIGHT * by_keys, _energy(latent.down, statistics.input_moment)
    scale, blocks = _scale(read, cached), math.ceil(shape.latent_dim / GGML_BLOCK)
    if shape.normed:  # the norm needs its inputs as they are
        latent = replace(latent, gain=scale)
    else:
        down, keys, values = latent.down * scale[:, None], latent.keys / scale, latent.values / scale
        latent = replace(latent, down=down, keys=keys, values=values)
    ranked = (read * cached).argsort(descending=True)
    order = torch.cat([ranked[block::blocks] for block in range(blocks)])
    keys, values = latent.keys[..., order], latent.values[..., order]
    return replace(latent, down=latent.down[order], keys=keys, values=values, gain=latent.gain[order])


def _head_weights(statistics: AttentionStatistics) -> Tensor:
    """What each head's logit errors cost. They count by the root, and their sum has its true size."""
    mass = statistics.later_mass
    return mass * mass.square().sum() / (mass.sum() + TINY)


def _energy(rows: Tensor, moment: Tensor) -> Tensor:
    return ((rows @ moment) * rows).sum(dim=-1)


def _scale(read: Tensor, cached: Tensor) -> Tensor:
    read, cached = (each.clamp(min=0) + 1e-6 * each.mean().abs() + TINY for each in (read, cached))
    scale = (read / cached) ** 0.25
    return scale / scale.log().mean().exp()
