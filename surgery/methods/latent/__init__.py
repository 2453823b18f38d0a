"""Latent attention by least squares, from statistics of real text. docs/methods/latent.md says why."""

from dataclasses import replace
from functools import cache, cached_property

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
ROUGH_KEY_WEIGHT, ROUGH_ROUNDS = 4.0, 2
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


class RoughLatents:
    """Quick fits of many sizes, which must agree in their norm and biases.

    They share the latent's directions. An error is that of the rotary key, which is measured once for each
    width, plus what the latent leaves out.
    """

    def __init__(
        self,
        weights: AttentionWeights,
        statistics: AttentionStatistics,
        first: LatentShape,
        cache_bits: int | None = None,
    ) -> None:
        self._weights, self._statistics, self._noise = weights, statistics, NOISE.get(cache_bits, 0)
        splitter = KeySplitter(weights, statistics, self._noise)
        self._keys = cache(lambda rope_dim: splitter.split(replace(first, rope_dim=rope_dim), ROUGH_ROUNDS))
        self._compressor = Compressor(weights, self._keys(first.rope_dim).free, statistics, first)
        self._key_errors: dict[int, float] = {}

    def fit(self, shape: LatentShape) -> dict[str, Tensor]:
        keys = self._keys(shape.rope_dim)
        latent = self._compressor.compress(ROUGH_KEY_WEIGHT, shape, keys.free)
        if self._noise:
            keys = balanced_keys(keys, self._statistics)
            latent = balanced_latent(latent, self._weights, self._statistics, shape)
        return _tensors(self._weights, keys, latent, shape)

    def error(self, shape: LatentShape) -> float:
        if shape.rope_dim not in self._key_errors:
            keys = self._keys(shape.rope_dim)
            sampled_queries = self._statistics.sampled_queries.with_shared_key(keys.rotary, keys.frequencies)
            self._key_errors[shape.rope_dim] = sampled_queries.key_error(
                replace(self._weights, q=keys.queries, k=keys.free)
            )
        return self._key_errors[shape.rope_dim] + self._left_out[shape.latent_dim].item()

    @cached_property
    def _left_out(self) -> Tensor:
        return self._compressor.left_out(ROUGH_KEY_WEIGHT)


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
