"""Give an attention module a sliding window. It keeps its projections and norms, and gets another kernel."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from .grouped_attention import find_cache
from .layer_shape import HeadGroup
from .softmax_shape import SINK_LOGITS
from .summary import FittedSummary, Summary
from .window_cache import HeldTokens, WindowLayer
from .window_kernel import Places, Reach, attend, causal
from .window_shape import FITTED, WindowShape

KERNEL = "surgery_window"
# Every checkpoint's copy of this file registers the name, so the kernel itself comes from the module.
AttentionInterface.register(
    KERNEL, lambda module, *args, **kwargs: module.window_kernel(module, *args, **kwargs)
)


@dataclass(frozen=True)
class _Call:
    """Reaches the kernel in place of the mask."""

    real: Tensor | None
    starts: Tensor | None
    images: Tensor | None
    kept: WindowLayer | None


def use_kernel(attention: Any, kernel: Callable[..., tuple[Tensor, None]]) -> None:
    attention.model_config, attention.config = attention.config, copy(attention.config)
    attention.config._attn_implementation, attention.window_kernel = KERNEL, kernel


def with_window(attention: Any, shape: WindowShape) -> Any:
    use_kernel(attention, _kernel)
    attention.window_shape, attention.head_groups = shape, shape.groups
    if shape.sink == "logit":
        setattr(attention, SINK_LOGITS, nn.Parameter(torch.zeros(shape.query_heads)))
        for projection in attention.children():
            if isinstance(projection, nn.Linear) and projection.bias is None:
                projection.bias = nn.Parameter(torch.zeros(projection.out_features))
    attention.summary_names = list(shape.summary_tensors())
    for name, spec in shape.summary_tensors().items():
        zeros = torch.zeros(spec.size)
        setattr(attention, name, nn.Parameter(zeros) if spec.part else nn.Buffer(zeros))
    if attention.model_config._attn_implementation != "vllm":
        attention.register_forward_pre_hook(_prepare, with_kwargs=True)
    return attention


def summary_of(attention: Any, rows: slice = slice(None)) -> Summary | FittedSummary:
    tensors = (getattr(attention, name)[rows] for name in attention.summary_names)
    return FittedSummary(*tensors) if attention.window_shape.sink == FITTED else Summary(*tensors)


def _prepare(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if attention.model_config._attn_implementation == "sglang":  # it would run with no cache, and be wrong
        raise ValueError("SGLang cannot run these windowed layers. Serve the model with vLLM.")
    cache = find_cache(dict(kwargs))
    kept = None if cache is None else WindowLayer.of(cache, attention.layer_idx)
    real, starts, images = map(kwargs.get, ("real_tokens", "sequence_starts", "images"))
    return args, kwargs | {"attention_mask": _Call(real, starts, images, kept)}


def _kernel(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, call: _Call, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    shape, groups, sinks = (
        attention.window_shape,
        attention.head_groups,
        getattr(attention, SINK_LOGITS, None),
    )
    length = call.kept.get_seq_length() if call.kept else key.shape[2]
    if call.real is not None:
        # Padding moves to the front, so that it takes no room in a window wherever it lay.
        query = _taken(query, moved := call.real.byte().argsort(dim=1, stable=True))

    def of_heads(whole: Tensor, heads: Sequence[int], dim: int) -> Tensor:
        return (
            whole if len(groups) == 1 else whole.index_select(dim, torch.tensor(heads, device=whole.device))
        )

    def attended(place: int, group: HeadGroup) -> Tensor:
        readers = shape.readers(group.heads)
        summary = summary_of(attention) if not place and shape.summary and length > shape.window else None
        own_sinks = None if sinks is None else of_heads(sinks, readers, 0)
        reach = Reach(group.window or length, shape.first_tokens, own_sinks, summary)
        held = call.kept.group(place, group.window) if call.kept else None
        own = of_heads(query, readers, 1), of_heads(key, group.heads, 1), of_heads(value, group.heads, 1)
        return _attended(*own, call, held, reach, scaling, options.get("softcap")).to(value.dtype)

    mixed, *others = starmap(attended, enumerate(groups))
    if others:
        order = [reader for group in groups for reader in shape.readers(group.heads)]
        mixed = of_heads(
            torch.cat([mixed, *others], dim=2), sorted(range(len(order)), key=order.__getitem__), 2
        )
    if call.real is not None:
        mixed = _taken(mixed.transpose(1, 2), moved.argsort(dim=1)).transpose(1, 2).contiguous()
    return mixed, None


def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    call: _Call,
    held: HeldTokens | None,
    reach: Reach,
    scaling: float,
    cap: float | None,
) -> Tensor:
    """Of one group, from its new keys and values."""
    ranks, packed, images = torch.arange(tokens := key.shape[2], device=key.device)[None], None, call.images
    if call.real is not None:
        ranks = (call.real.cumsum(dim=1) - 1).where(call.real, -1).to(key.device)
    elif call.starts is not None and held is None:  # with a cache, transformers ignores packing too
        starts = call.starts.to(key.device)
        ranks, packed = ranks - (ranks * starts).cummax(dim=1).values, starts.cumsum(dim=1)
    if held is not None:
        key, value, ranks = held.joined(key, value, ranks)
    if images is not None:
        images = F.pad(images[:, -tokens:].to(key.device), (key.shape[2] - tokens, 0), value=-1)
    if call.real is not None:
        order = (ranks >= 0).byte().argsort(dim=1, stable=True)
        key, value, ranks = _taken(key, order), _taken(value, order), ranks.gather(1, order)
        images = None if images is None else images.gather(1, order)
    firsts = None if held is None else held.keep(key, value, ranks, reach.first_tokens)
    unusual = call.real, packed, images, cap, reach.sink_logits, reach.summary
    if key.shape[2] == tokens <= reach.window and all(each is None for each in unusual):
        return causal(query, key, value, scaling)
    return attend(query, key, value, scaling, reach, cap, Places(ranks, packed, images), firsts)


def _taken(heads: Tensor, order: Tensor) -> Tensor:
    return heads.take_along_dim(order.to(heads.device)[:, None, :, None], dim=2)
