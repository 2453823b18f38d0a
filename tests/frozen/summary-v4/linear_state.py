"""What a linear layer keeps in transformers' cache, in place of keys and values."""

from typing import Any

from torch import Tensor

from .own_cache_layer import OwnCacheLayer


class StateLayer(OwnCacheLayer):
    by_row = "matrices", "recent"
    matrices: Tensor | None
    recent: Tensor | None  # the convolution's last inputs

    def advance(self, tokens: int, matrices: Tensor, recent: Tensor | None) -> None:
        self.matrices, self.recent, self.is_initialized = matrices, recent, True
        self._tokens += tokens

    def update(self, *_: Any, **__: Any) -> None:
        raise ValueError("This cache belongs to a model with a linear-attention layer here.")
