"""What a linear layer keeps in transformers' cache, in place of keys and values."""

from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer


class StateLayer(CacheLayerMixin):
    """It counts tokens as a softmax layer does, so stock code finds positions and masks as usual."""

    is_sliding = is_croppable = supports_early_init = False
    matrices: Tensor | None
    recent: Tensor | None  # the convolution's last inputs

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity  # of the softmax layers in a static cache, or -1
        self.reset()

    @classmethod
    def of(cls, cache: Cache, index: int) -> "StateLayer":
        """The cache was made with an empty key/value layer at `index`, which is replaced on first use."""
        layers = cache.layers
        layers += [DynamicLayer() for _ in range(index + 1 - len(layers))]
        if not isinstance(layers[index], cls):
            full = (layer.get_max_length() for layer in layers if not layer.is_sliding)
            layers[index] = cls(max(full, default=-1))
        return layers[index]

    def advance(self, tokens: int, matrices: Tensor, recent: Tensor | None) -> None:
        self.matrices, self.recent, self.is_initialized = matrices, recent, True
        self._tokens += tokens

    def reset(self) -> None:
        self.matrices = self.recent = None
        self._tokens = 0

    def get_seq_length(self) -> int:
        return self._tokens

    def get_max_length(self) -> int:
        return self._capacity

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return max(self._capacity, self._tokens + query_length), 0

    def reorder_cache(self, rows: Tensor) -> None:
        self.matrices, self.recent = (
            None if held is None else held[rows.to(held.device)] for held in (self.matrices, self.recent)
        )

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.matrices, self.recent = (
            None if held is None else held.repeat_interleave(repeats, dim=0)
            for held in (self.matrices, self.recent)
        )

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("A linear-attention layer cannot take tokens back out of its state.")

    def update(self, *_: Any, **__: Any) -> None:
        raise ValueError("This cache belongs to a model with a linear-attention layer here.")

    lazy_initialization = update

    def offload(self) -> None:
        """The state is small, and stays where it is."""

    prefetch = offload
