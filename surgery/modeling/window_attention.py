"""Give an attention module a sliding window. It keeps its projections and norms, and gets another kernel."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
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

    by_row = "keys", "values", "ranks", "first_keys", "first_values"
    keys: Any
    values: Any
    ranks: Any
    first_keys: Any
    first_values: Any

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The kernel then calls `keep`."""
        self._tokens += keys.shape[2]
        if self.keys is None:
            return keys, values
        return torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)

    def ranks_with(self, new: Tensor) -> Tensor:
        """Of the held tokens and the new ones, whose own ranks start at 0."""
        if self.ranks is None:
            return new
        return torch.cat([self.ranks, torch.where(new < 0, -1, new + self.ranks[:, -1:] + 1)], dim=1)

    def keep(self, keys: Tensor, values: Tensor, ranks: Tensor, shape: WindowShape) -> None:
        """Any padding comes first."""
        ranks = ranks.expand(len(keys), -1)
        if shape.first_tokens:
            held = None if self.first_keys is None else (self.first_keys, self.first_values)
            self.first_keys, self.first_values = first_tokens(keys, values, ranks, shape.first_tokens, held)
        self.keys, self.values = keys[:, :, -shape.window :], values[:, :, -shape.window :]
        self.window = shape.window
        self.ranks, self.is_initialized = ranks[:, -shape.window :], True
        if keys.shape[2] > shape.window + 1:  # a view would keep the whole prompt in memory
            self._change(Tensor.clone)


@dataclass(frozen=True)
class _Call:
    """Reaches the kernel in place of the mask."""

    real: Tensor | None
    starts: Tensor | None
    images: Tensor | None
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
    real, starts, images = map(kwargs.get, ("real_tokens", "sequence_starts", "images"))
    return args, kwargs | {"attention_mask": _Call(real, starts, images, kept)}


def _kernel(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, call: _Call, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    shape, kept, tokens = attention.window_shape, call.kept, query.shape[2]
    places, firsts = _places(call, tokens, key), None
    if call.real is not None:
        # Padding moves to the front, so that it takes no room in a window wherever it lay.
        order, moved = (each.byte().argsort(dim=1, stable=True) for each in (places.ranks >= 0, call.real))
        key, value, query = _taken(key, order), _taken(value, order), _taken(query, moved)
        images = None if places.images is None else places.images.gather(1, order)
        places = Places(places.ranks.gather(1, order), images=images)
    if kept is not None:
        kept.keep(key, value, places.ranks, shape)
        firsts = (kept.first_keys, kept.first_values) if shape.first_tokens else None
    summary = (
        Summary(*(getattr(attention, name) for name in shape.summary_tensors())) if shape.summary else None
    )
    reach = Reach(shape.window, shape.first_tokens, getattr(attention, SINK_LOGITS, None), summary)
    mixed = attend(query, key, value, scaling, reach, options.get("softcap"), places, firsts)
    if call.real is not None:
        mixed = _taken(mixed.transpose(1, 2), moved.argsort(dim=1)).transpose(1, 2).contiguous()
    return mixed, None


def _places(call: _Call, tokens: int, key: Tensor) -> Places:
    """Of the keys, whose last `tokens` are new."""
    ranks, packed, images = torch.arange(tokens, device=key.device)[None], None, call.images
    if call.real is not None:
        ranks = (call.real.cumsum(dim=1) - 1).where(call.real, -1).to(key.device)
    elif call.starts is not None and call.kept is None:  # with a cache, transformers ignores packing too
        starts = call.starts.to(key.device)
        ranks, packed = ranks - (ranks * starts).cummax(dim=1).values, starts.cumsum(dim=1)
    if images is not None:
        images = F.pad(images[:, -tokens:].to(key.device), (key.shape[2] - tokens, 0), value=-1)
    return Places(ranks if call.kept is None else call.kept.ranks_with(ranks), packed, images)


def _taken(heads: Tensor, order: Tensor) -> Tensor:
    return heads.take_along_dim(order.to(heads.device)[:, None, :, None], dim=2)
