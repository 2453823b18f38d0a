"""One latent for every head's values and position-free keys: the inputs' directions that they read most."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import power, row_scale
from surgery.methods.statistics import AttentionStatistics
from surgery.modeling.latent_shape import LatentShape

# Under a norm, one constant dimension is this many times the size of the rest, so the divisor is constant.
CONSTANT_SIZE = 4.0
TINY = 1e-60


@dataclass(frozen=True)
class Compressed:
    down: Tensor  # [latent_dim, inputs]
    keys: Tensor  # [query_heads, head_dim, latent_dim]
    values: Tensor  # [query_heads, head_dim, latent_dim]
    value_bias: Tensor  # [query_heads, head_dim]
    size: float  # what the norm will divide the latent by, or 1
    gain: Tensor  # [latent_dim]: what it will then multiply it by


class Compressor:
    def __init__(
        self, weights: AttentionWeights, keys: Tensor, statistics: AttentionStatistics, shape: LatentShape
    ) -> None:
        self._source, self._shape, self._mean = weights, shape, statistics.anchors[0]
        self._solved: dict[float, Tensor] = {}
        # Biases can carry the mean, and save the latent a dimension.
        self._centred = shape.bias and not shape.normed
        inputs = weights.hidden if self._centred else len(self._mean)
        # An error in what many keys share does not average out, so that counts beside the covariance.
        later, first = statistics.anchors[:, :inputs]
        shared = torch.stack([first - later] if self._centred else [first - later, later])
        moment = statistics.key_covariance[:inputs, :inputs] + shared.T @ shared
        spread, axes = torch.linalg.eigh(moment)
        spread = spread.clamp(min=1e-12 * spread[-1].item()).sqrt()
        self._whitening, self._colouring = (axes / spread).T, axes * spread
        # In whitened inputs, the lowest-variance function that is 1 on every kind of token.
        self._constant = self._whitening @ later

        self._values = weights.v.repeat_interleave(shape.query_heads // weights.kv_heads, dim=0)
        self._white_keys, self._white_values = map(self._whitened, (keys, self._values))
        value_metric = weights.output_metric() * statistics.value_energy[:, None, None]
        self._value_energy = _energy(self._white_values, value_metric)
        # The statistics count heads by the root of their sensitivity. The sum gets back its true size.
        mass, asked = statistics.later_mass, statistics.query_moment
        variances = (asked * (keys @ statistics.key_covariance @ keys.mT)).sum(dim=(1, 2))
        restored = (mass.square() @ variances) / (mass @ variances + TINY)
        self._key_energy = _energy(self._white_keys, asked * (restored * mass)[:, None, None])

    def _whitened(self, heads: Tensor) -> Tensor:
        return heads[..., : len(self._colouring)] @ self._colouring

    def left_out(self, key_weight: float) -> Tensor:
        """The predicted error of the output, for each size of latent from 0."""
        directions = self._directions(key_weight)
        energies = ((self._value_energy + self._key_energy) @ directions * directions).sum(dim=0)
        return F.pad(energies.clamp(min=0).flip(0).cumsum(dim=0).flip(0), (0, 1))

    def _directions(self, key_weight: float) -> Tensor:
        """In whitened inputs, the strongest first, so that every size of latent is a prefix."""
        if key_weight in self._solved:
            return self._solved[key_weight]
        shape = self._shape
        energy = self._value_energy + key_weight * self._key_energy
        if shape.normed:
            constant = F.normalize(self._constant, dim=0)
            others = torch.eye(len(constant)).to(constant) - constant.outer(constant)
            energy = others @ energy @ others + (2 * energy.trace() + 1) * constant.outer(constant)
        return self._solved.setdefault(key_weight, torch.linalg.eigh(energy).eigenvectors.flip(1))

    def compress(self, key_weight: float, shape: LatentShape, keys: Tensor | None = None) -> Compressed:
        """`shape` may differ from the first in its sizes. Another rotary key needs its own `keys`."""
        white_keys = self._white_keys if keys is None else self._whitened(keys)
        source, directions = self._source, self._directions(key_weight)[:, : shape.latent_dim]
        down = directions.T @ self._whitening
        scale, size = (row_scale(source.v, source.hidden).mean() / row_scale(down, source.hidden))[:, 0], 1.0
        gain = torch.ones_like(scale)
        if shape.normed:
            level, rest = (directions[:, 0] @ self._whitening @ self._mean).item(), scale[1:].norm().item()
            scale[0] = CONSTANT_SIZE * rest / level
            size = rest * ((CONSTANT_SIZE**2 + 1) / shape.latent_dim) ** 0.5
            # Left large, it would magnify every training step in the weights that read it.
            gain[0] = 1 / (CONSTANT_SIZE * (shape.latent_dim - 1) ** 0.5)
        down, up = down * scale[:, None], directions / scale
        value_bias = torch.zeros_like(self._values[..., 0])
        if self._centred:
            down = torch.cat([down, -down @ self._mean[:-1, None]], dim=1)
            value_bias = self._values @ self._mean
        return Compressed(down, white_keys @ up, self._white_values @ up, value_bias, size, gain)


def _energy(heads: Tensor, metric: Tensor) -> Tensor:
    rows = (power(metric, 0.5) @ heads).flatten(0, 1)
    return rows.T @ rows
