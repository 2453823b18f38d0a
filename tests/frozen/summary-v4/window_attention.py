"""Give an attention module a sliding window. It keeps its projections and norms, and gets another kernel."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from .grouped_attention import find_cache
from .own_cache_layer import OwnCacheLayer
from .softmax_shape import SINK_LOGITS
from .window_kernel import Places, Reach, Summary, attend, first_tokens
from .window_shape import WindowShape

KERNEL = "surgery_window"
# Every checkpoint's copy of this file registers the name, so the kernel itself comes from the module.
AttentionInterface.register(
    KERNEL, lambda module, *args, **kwargs: module.window_kernel(module, *args, **kwargs)
)


class WindowLayer(OwnCacheLayer):
    """Holds the last `window` tokens, and a copy of the first few."""

    by_row = "keys", "values", "ranks", "real_count", "first_keys", "first_values"
    keys: Any
    values: Any
    ranks: Any
    real_count: Any
    first_keys: Any
    first_values: Any

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The kernel then calls `keep`."""
        self._tokens += keys.shape[2]
        if self.keys is None:
            return keys, values
        return torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)

    def keep(self, keys: Tensor, values: Tensor, new_ranks: Tensor, shape: WindowShape) -> Tensor:
        """Returns the ranks of all those keys."""
        ranks = new_ranks.expand(len(keys), -1)
        if self.ranks is not None:
            ranks = torch.cat([self.ranks, torch.where(ranks < 0, -1, ranks + self.real_count)], dim=1)
        self.real_count = (new_ranks >= 0).sum(dim=1, keepdim=True).expand(len(keys), 1) + (
            0 if self.real_count is None else self.real_count
        )
        if shape.first_tokens:
            held = None if self.first_keys is None else (self.first_keys, self.first_values)
            self.first_keys, self.first_values = first_tokens(keys, values, ranks, shape.first_tokens, held)
        self.keys, self.values = keys[:, :, -shape.window :], values[:, :, -shape.window :]
        self.window = shape.window
        self.ranks, self.is_initialized = ranks[:, -shape.window :], True
        if new_ranks.shape[1] > 1:  # a view would keep the whole prompt in memory
            self._change(Tensor.clone)
        return ranks


@dataclass(frozen=True)
class _Call:
    """Reaches the kernel in place of the mask."""

    real: Tensor | None
    starts: Tensor | None
    kept: WindowLayer | None


def with_window(attention: Any, shape: WindowShape) -> Any:
    attention.model_config, attention.config = attention.config, copy(attention.config)
    attention.config._attn_implementation = KERNEL
    attention.window_shape, attention.window_kernel = shape, _kernel
    if shape.sink == "logit":
        setattr(attention, SINK_LOGITS, nn.Parameter(torch.zeros(shape.query_heads)))
        for projection in attention.children():
            if isinstance(projection, nn.Linear) and projection.bias is None:
                projection.bias = nn.Parameter(torch.zeros(projection.out_features))
    for name, spec in shape.summary_tensors().items():
        setattr(attention, name, nn.Parameter(torch.zeros(spec.size)))
    attention.register_forward_pre_hook(_prepare, with_kwargs=True)
    return attention


def _prepare(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if attention.model_config._attn_implementation == "vllm":  # it would run with no cache, and be wrong
        raise ValueError("vLLM cannot run these windowed layers. Use `surgery export`.")
    cache = find_cache(dict(kwargs))
    kept = None if cache is None else WindowLayer.of(cache, attention.layer_idx)
    return args, kwargs | {
        "attention_mask": _Call(kwargs.get("real_tokens"), kwargs.get("sequence_starts"), kept)
    }


def _kernel(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, call: _Call, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    shape, kept, firsts, packed = attention.window_shape, call.kept, None, None
    ranks = torch.arange(query.shape[2], device=query.device)[None]
    if call.real is not None:
        ranks = (call.real.cumsum(dim=1) - 1).where(call.real, -1).to(query.device)
    elif call.starts is not None and kept is None:  # with a cache, transformers ignores packing too
        starts = call.starts.to(query.device)
        ranks, packed = ranks - (ranks * starts).cummax(dim=1).values, starts.cumsum(dim=1)
    if kept is not None:
        ranks = kept.keep(key, value, ranks, shape)
        firsts = (kept.first_keys, kept.first_values) if shape.first_tokens else None
    summary = (
        Summary(*(getattr(attention, name) for name in shape.summary_tensors())) if shape.summary else None
    )
    reach = Reach(shape.window, shape.first_tokens, getattr(attention, SINK_LOGITS, None), summary)
    return attend(
        query, key, value, scaling, reach, options.get("softcap"), Places(ranks, packed), firsts
    ), None
