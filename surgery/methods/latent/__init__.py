"""Latent attention by least squares, from statistics of real text. docs/methods/latent.md says why."""

from dataclasses import replace

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.methods.latent.balancing import balanced_keys, balanced_latent
from surgery.methods.latent.compression import Compressed, Compressor
from surgery.methods.latent.rotary import KeySplitter, SplitKeys
from surgery.methods.latent.values import refit_values
from surgery.methods.statistics import AttentionStatistics
from surgery.modeling.latent_shape import LATENT_GAIN, ROPE_FREQUENCIES, LatentShape

# One attempt for each: how much keys count beside values, as a multiple of what a quadratic predicts.
KEY_WEIGHTS = (1.0, 4.0, 16.0)
# By bits: the variance that rounding adds, over the mean square of what is cached. FP8's is too small to fit
# for, and each of its numbers has its own scale.
NOISE: dict[int | None, float] = {4: 0.01}


def fit_latent(
    weights: AttentionWeights,
    statistics: AttentionStatistics,
    shape: LatentShape,
    cache_bits: int | None = None,
) -> dict[str, Tensor]:
    """The layer's tensors, by their names in it. Expects float64."""
    noise, heads = NOISE.get(cache_bits, 0), torch.arange(shape.query_heads)
    keys = KeySplitter(weights, statistics, noise).split(shape)
    compressor = Compressor(weights, keys.free, statistics, shape)
    sampled_queries = statistics.sampled_queries.with_shared_key(keys.rotary, keys.frequencies)
    latents = (compressor.compress(key_weight, shape) for key_weight in KEY_WEIGHTS)
    latent, fitted = min(
        ((each, _as_ordinary_heads(weights, keys, each)) for each in latents),
        key=lambda pair: sampled_queries.errors(pair[1], heads).total,
    )
    latent = refit_values(latent, fitted, statistics, sampled_queries, shape.bias)
    if noise:
        keys, latent = balanced_keys(keys, statistics), balanced_latent(latent, weights, statistics, shape)
    return _tensors(weights, keys, latent, shape)


def _tensors(
    weights: AttentionWeights, keys: SplitKeys, best: Compressed, shape: LatentShape
) -> dict[str, Tensor]:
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
    """Without the rotary key."""
    k, v = latent.keys @ latent.down, latent.values @ latent.down
    v[..., -1] += latent.value_bias
    return replace(source, q=keys.queries, k=k, v=v)
