"""Latent attention by least squares, from statistics of real text. docs/latent.md gives the reasoning."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.calibration.statistics import AttentionStatistics
from surgery.methods.latent.compression import Compressed, Compressor
from surgery.methods.latent.rotary import SplitKeys, split_keys
from surgery.modeling.latent_shape import LATENT_GAIN, ROPE_FREQUENCIES, LatentShape

# One attempt for each: how much keys count beside values, as a multiple of what a quadratic predicts.
KEY_WEIGHTS = (1.0, 4.0, 16.0)


def fit_latent(
    weights: AttentionWeights, statistics: AttentionStatistics, shape: LatentShape
) -> dict[str, Tensor]:
    """The layer's tensors, by their names in it. Expects float64."""
    keys = split_keys(weights, statistics, shape)
    compressor = Compressor(weights, keys.free, statistics, shape)
    sampled_queries = statistics.sampled_queries.at_frequencies(keys.frequencies)
    heads = torch.arange(shape.query_heads)
    best = min(
        map(compressor.compress, KEY_WEIGHTS),
        key=lambda latent: sampled_queries.errors(_as_ordinary_heads(weights, keys, latent), heads).total,
    )
    tensors = {
        "o_proj.weight": weights.o.flatten(1),
        "o_proj.bias": weights.o_bias,
        "k_up_proj.weight": best.keys.flatten(0, 1) * best.size / best.gain,
        "v_up_proj.weight": best.values.flatten(0, 1) * best.size / best.gain,
        "v_up_proj.bias": best.value_bias.flatten(),
        LATENT_GAIN: best.gain,
        ROPE_FREQUENCIES: keys.frequencies.double(),
    }
    for name, rows in (("q", keys.queries.flatten(0, 1)), ("latent", best.down), ("rope", keys.rotary)):
        tensors |= {f"{name}_proj.weight": rows[:, : weights.hidden], f"{name}_proj.bias": rows[:, -1]}
    needed = shape.tensor_shapes(weights.hidden)
    return {name: tensor for name, tensor in tensors.items() if name in needed and tensor is not None}


def _as_ordinary_heads(source: AttentionWeights, keys: SplitKeys, latent: Compressed) -> AttentionWeights:
    k = torch.cat([keys.rotary.expand(len(source.q), -1, -1), latent.keys @ latent.down], dim=1)
    v = latent.values @ latent.down
    v[..., -1] += latent.value_bias
    return replace(source, q=keys.queries, k=k, v=v)
