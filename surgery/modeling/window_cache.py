"""The cache of a windowed layer in transformers: one entry for each group of heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .own_cache_layer import OwnCacheLayer
from .window_kernel import first_tokens


class HeldTokens:
    """The last `window` tokens of a group of heads, or all of them, and a copy of the first few."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.tensors: dict[str, Tensor] = {}  # each has a row for each sequence

    def joined(self, keys: Tensor, values: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The held tokens and then these new ones, whose own ranks start at 0."""
        if not (held := self.tensors):
            return keys, values, ranks
        ranks = torch.where(ranks < 0, -1, ranks + held["ranks"][:, -1:] + 1)
        keys, values = torch.cat([held["keys"], keys], dim=2), torch.cat([held["values"], values], dim=2)
        return keys, values, torch.cat([held["ranks"], ranks], dim=1)

    def keep(self, keys: Tensor, values: Tensor, ranks: Tensor, first: int) -> tuple[Tensor, Tensor] | None:
        """Any padding comes first. Returns the `first` tokens of each sequence."""
        ranks, start, held, firsts = ranks.expand(len(keys), -1), -(self.window or 0), self.tensors, None
        self.tensors = {"keys": keys[:, :, start:], "values": values[:, :, start:], "ranks": ranks[:, start:]}
        if first:
            earlier = (held["first_keys"], held["first_values"]) if held else None
            firsts = first_tokens(keys, values, ranks, first, earlier)
            self.tensors["first_keys"], self.tensors["first_values"] = firsts
        if self.window and keys.shape[2] > self.window + 1:  # a view would keep the whole prompt in memory
            self.change(Tensor.clone)
        return firsts

    def change(self, change: Callable[[Tensor], Tensor]) -> None:
        self.tensors = {name: change(tensor) for name, tensor in self.tensors.items()}


class WindowLayer(OwnCacheLayer):
    by_row = ()

    def reset(self) -> None:
        super().reset()
        self.groups: list[HeldTokens] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The kernel divides the new tokens among the groups."""
        self._tokens += keys.shape[2]
        self.is_initialized = True
        return keys, values

    def group(self, place: int, window: int | None) -> HeldTokens:
        if place == len(self.groups):
            self.groups.append(HeldTokens(window))
        return self.groups[place]

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for group in self.groups:
            group.change(change)
