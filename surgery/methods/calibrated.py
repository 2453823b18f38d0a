"""Choose what the calibration pass does with each layer."""

import torch

from surgery.calibration.layer import Layer, Method, Replacement
from surgery.methods.fit import fit_heads
from surgery.methods.latent import fit_latent
from surgery.methods.linear.fitting import fit_linear
from surgery.methods.pooling import POOLING
from surgery.modeling.latent_shape import LatentShape


def method_for(sharing: str | None, groups: int, latent: LatentShape | None) -> Method:
    """Layers that stay softmax get `groups` K/V heads, by the method named `sharing`, or a `latent`."""

    def replace(layer: Layer) -> Replacement:
        weights = layer.weights
        if layer.linear:
            tensors, step = fit_linear(weights, layer.examples, layer.linear, layer.runtime, layer.seed)
            return Replacement(tensors, steps=[step])
        if latent:
            exact = weights.to(layer.runtime.solver).to(torch.float64)
            return Replacement(fit_latent(exact, layer.statistics(), latent))
        if groups == weights.kv_heads:
            return Replacement(weights)
        if sharing in POOLING:
            generator = torch.Generator().manual_seed(layer.seed)
            return Replacement(POOLING[sharing](weights.to("cpu"), groups, generator))
        exact = weights.to(layer.runtime.solver).to(torch.float64)
        fitted, head_groups = fit_heads(exact, layer.statistics(), groups)
        return Replacement(fitted, head_groups)

    return replace
