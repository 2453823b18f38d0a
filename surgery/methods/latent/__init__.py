"""Latent attention by least squares, from statistics of real text. docs/latent.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.calibration.statistics import AttentionStatistics
from surgery.methods.latent.compression import Compressed, Compressor
from surgery.methods.latent.rotary import SplitKeys, split_keys
from surgery.methods.latent.values import refit_values
from surgery.modeling.latent_shape import LATENT_GAIN, ROPE_FREQUENCIES, LatentShape

# One attempt for each: how much keys count beside values, as a multiple of what a quadratic predicts.
KEY_WEIGHTS = (1.0, 4.0, 16.0)


def fit_latent(
    weights: AttentionWeights, statistics: AttentionStatistics, shape: LatentShape
) -> dict[str, Tensor]:
    """The layer's tensors, by their names in it. Expects float64."""
    return fit_latents(weights, statistics, [shape], rough=False)[0][0]


def fit_latents(
    weights: AttentionWeights,
    statistics: AttentionStatistics,
    shapes: Sequence[LatentShape],
    rough: bool = True,
) -> list[tuple[dict[str, Tensor], float]]:
    """With their errors. They differ only in the latent's size, so they share all but the last step.

    A `rough` fit leaves out the values' second solve, which the errors never count.
    """
    middle, heads = shapes[len(shapes) // 2], torch.arange(shapes[0].query_heads)
    keys = split_keys(weights, statistics, middle)
    compressor = Compressor(weights, keys.free, statistics, middle)
    sampled_queries = statistics.sampled_queries.at_frequencies(keys.frequencies)

    @cache
    def attempt(key_weight: float, shape: LatentShape) -> tuple[Compressed, float]:
        latent = compressor.compress(key_weight, shape)
        return latent, sampled_queries.errors(_as_ordinary_heads(weights, keys, latent), heads).total

    key_weight = min(KEY_WEIGHTS, key=lambda each: attempt(each, middle)[1])
    fits = []
    for shape in shapes:
        latent, error = attempt(key_weight, shape)
        if not rough:
            fitted = _as_ordinary_heads(weights, keys, latent)
            latent = refit_values(latent, fitted, statistics, sampled_queries, shape.bias)
        fits.append((_tensors(weights, keys, latent, shape), error))
    return fits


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
    k = torch.cat([keys.rotary.expand(len(source.q), -1, -1), latent.keys @ latent.down], dim=1)
    v = latent.values @ latent.down
    v[..., -1] += latent.value_bias
    return replace(source, q=keys.queries, k=k, v=v)
