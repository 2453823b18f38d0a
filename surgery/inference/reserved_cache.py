"""A KV cache that keeps room for more tokens.

DynamicCache copies all that it holds at every step, and StaticCache attends over its empty slots.
"""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

MORE_ROOM = 64  # tokens, once it is full


class _ReservedLayer(DynamicLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._slots = length, list[Tensor]()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self._slots or end > self._slots[0].shape[2]:
            length = self._length if end <= self._length else end + MORE_ROOM
            self._slots = [new.new_empty(*new.shape[:2], length, new.shape[3]) for new in (keys, values)]
            if start:
                self._slots[0][:, :, :start], self._slots[1][:, :, :start] = self.keys, self.values
        for slots, new in zip(self._slots, (keys, values), strict=True):
            slots[:, :, start:end] = new
        self.keys, self.values = (slots[:, :, :end] for slots in self._slots)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.is_initialized:
            end = self.get_seq_length()
            self._slots = [slots[beam_idx.to(slots.device)] for slots in self._slots]
            self.keys, self.values = (slots[:, :, :end] for slots in self._slots)


def reserved_cache(config: Any, length: int, windows_too: bool = True) -> Cache:
    """With `windows_too`, sliding-window layers keep every token, and their masks hide the old ones."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer or (windows_too and isinstance(layer, DynamicLayer)):
            cache.layers[index] = _ReservedLayer(length)
    return cache


def keep_room(cache: Any) -> None:
    """From now on, in the full layers of a cache that a model made for itself."""
    for index, layer in enumerate(getattr(cache, "layers", [])):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _ReservedLayer(0)
            cache.layers[index].update(layer.keys, layer.values)
