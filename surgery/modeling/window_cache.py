"""The cache of a windowed layer in transformers: one entry for each group of heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .own_cache_layer import OwnCacheLayer
from .window_kernel import first_tokens

SPARE_TOKENS = 32


class HeldTokens:
    """The last `window` tokens of a group of heads, or all of them, and a copy of the first few."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.tensors: dict[str, Tensor] = {}  # each has a row for each sequence
        self._rooms: dict[str, tuple[Tensor, int]] = {}  # each with the count of its slots that are filled

    def joined(self, keys: Tensor, values: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The held tokens and then these new ones, whose own ranks start at 0."""
        if not (held := self.tensors):
            return keys, values, ranks
        ranks = torch.where(ranks < 0, -1, ranks + held["ranks"][:, -1:] + 1)
        keys, values = self._appended("keys", keys), self._appended("values", values)
        return keys, values, torch.cat([held["ranks"], ranks], dim=1)

    def _appended(self, name: str, new: Tensor) -> Tensor:
        """There is room for a few more tokens, or each step would copy all that is held."""
        held = self.tensors[name]
        if held.requires_grad or new.requires_grad:
            return torch.cat([held, new], dim=2)
        count, (room, filled) = held.shape[2], self._rooms.get(name, (held, 0))
        is_there = filled >= count and room[:, :, filled - count :].data_ptr() == held.data_ptr()
        if not is_there or filled + new.shape[2] > room.shape[2]:
            room = held.new_empty(*held.shape[:2], count + new.shape[2] + SPARE_TOKENS, held.shape[3])
            room[:, :, :count], filled = held, count
        end = filled + new.shape[2]
        room[:, :, filled:end], self._rooms[name] = new, (room, end)
        return room[:, :, filled - count : end]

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
        self._rooms = {}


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
