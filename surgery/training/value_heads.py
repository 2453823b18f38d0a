"""Two regularisers for a linear layer's value heads: dropout, and a penalty on their overlap."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from surgery.architecture.model import Architecture
from surgery.modeling.linear_attention import LinearAttention
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.uptrain import UptrainSettings
from surgery.training.distributed import placed_like, whole


class ValueDropout:
    """Drops value heads for whole sequences.

    The draw depends on the step and the sequence's place in the batch, so it is the same after a resume,
    and however the batch is divided.
    """

    def __init__(self, model: nn.Module, settings: UptrainSettings) -> None:
        self._chance, self._seed = settings.value_dropout, settings.seed
        self._layers = _linear_layers(model) if self._chance else []

    @contextmanager
    def applied(self, step: int, places: list[int]) -> Iterator[None]:
        """Stay inside for the backward pass too, which may run the layers again."""
        with ExitStack() as hooks:
            for layer in self._layers:
                draws = (random.Random(f"{self._seed} {step} {place} {layer.layer_idx}") for place in places)
                kept = [
                    [draw.random() >= self._chance for _ in range(layer.shape.value_heads)] for draw in draws
                ]
                scale = partial(_scale_heads, torch.tensor(kept) / (1 - self._chance))
                hooks.enter_context(layer.o_proj.register_forward_pre_hook(scale))
            yield


def _scale_heads(factors: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    # [sequences, tokens, value heads, all that each gives]
    heads = inputs[0].unflatten(2, (factors.shape[1], -1))
    return (heads * factors.to(heads)[:, None, :, None]).flatten(2)


def overlap(siblings: Tensor) -> Tensor:
    """Of [key heads, value heads of each, value_dim, hidden] weights, averaged over pairs that share a key.

    It is 0 if two heads read orthogonal subspaces, and 1 if one is a rotation of the other.
    """
    count, rows = siblings.shape[1], siblings.flatten(1, 2)
    products = (rows @ rows.mT).square().unflatten(2, (count, -1)).unflatten(1, (count, -1)).sum(dim=(2, 4))
    sizes = (products.diagonal(dim1=1, dim2=2) + 1e-20).sqrt()
    others = ~torch.eye(count, dtype=torch.bool, device=siblings.device)
    return (products / (sizes[:, :, None] * sizes[:, None]))[:, others].mean()


def penalise_overlap(model: nn.Module, strength: float) -> float:
    """Add the penalty's gradient to V's, the same in every process. Returns the layers' mean overlap."""
    layers = [layer for layer in _linear_layers(model) if layer.shape.value_heads > layer.shape.key_heads]
    total = 0.0
    for layer in layers:
        weight, shape = layer.v_proj.weight, layer.shape
        values = whole(weight).requires_grad_()
        share = overlap(values.view(shape.key_heads, -1, shape.value_dim, values.shape[1])) / len(layers)
        weight.grad += placed_like(torch.autograd.grad(strength * share, values)[0], weight)
        total += share.item()
    return total


def value_ratio(name: str, model: Architecture) -> float:
    """Value heads for each key head, in the layer of this tensor. 1 outside linear layers."""
    inside = (
        s
        for layer, s in model.layers_of(LinearShape).items()
        if name.startswith(model.attention_prefix(layer))
    )
    return next((shape.value_heads / shape.key_heads for shape in inside), 1)


def _linear_layers(model: nn.Module) -> list[LinearAttention]:
    return [module for module in model.modules() if isinstance(module, LinearAttention)]
