"""The base of our own layers of transformers' cache."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer


class OwnCacheLayer(CacheLayerMixin):
    """It counts tokens as a full softmax layer does, so stock code finds positions and masks as usual."""

    is_sliding = is_croppable = supports_early_init = False
    by_row: ClassVar[tuple[str, ...]]  # its tensors, each of which has a row for each sequence

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity  # of the softmax layers in a static cache, or -1
        self.reset()

    @classmethod
    def of(cls, cache: Cache, index: int) -> Self:
        """The cache was made with an empty key/value layer at `index`, which is replaced on first use."""
        layers = cache.layers
        layers += [DynamicLayer() for _ in range(index + 1 - len(layers))]
        if not isinstance(layers[index], cls):
            if layers[index].get_seq_length():
                raise ValueError(
                    "A linear or windowed layer cannot go on from keys and values that it did not cache "
                    "itself, as in prefix tuning."
                )
            # A family's own linear layers have no length.
            full = (layer.get_max_length() for layer in layers if not getattr(layer, "is_sliding", True))
            layers[index] = cls(max(full, default=-1))
        return layers[index]

    def reset(self) -> None:
        for name in self.by_row:
            setattr(self, name, None)
        self._tokens = 0

    def get_seq_length(self) -> int:
        return self._tokens

    def get_max_length(self) -> int:
        return self._capacity

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return max(self._capacity, self._tokens + query_length), 0

    def reorder_cache(self, rows: Tensor) -> None:
        self._change(lambda held: held[rows.to(held.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda held: held.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("A linear or windowed layer cannot take tokens back out of its state.")

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """Its tensors are made by the first tokens."""

    def offload(self) -> None:
        """It is small, and stays where it is."""

    prefetch = offload

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in self.by_row:
            if (held := getattr(self, name)) is not None:
                setattr(self, name, change(held))
