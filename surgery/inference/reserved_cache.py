"""A KV cache for a known number of tokens.

DynamicCache copies all that it holds at every step, and StaticCache attends over its empty slots.
"""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer


class _ReservedLayer(DynamicLayer):
    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._slots = [
                new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)
            ]
        start = self.get_seq_length()
        end = start + keys.shape[2]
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
