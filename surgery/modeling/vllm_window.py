"""Windowed layers in vLLM's Transformers backend. Each group of heads gets kernels and a cache of its own.

A layer keeps its family's projections, norms and RoPE. Only the call of its kernel comes here.
"""

from collections.abc import Sequence
from copy import copy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .family import Family
from .layer_shape import LayerShape
from .softmax_shape import SINK_LOGITS, SoftmaxShape
from .summary import LEVEL_RANGE, FittedSummary, Seen
from .vllm_cache import best_units, heads_on, is_divided, most_on_a_gpu, rounded_up, window_of
from .window_attention import summary_of, use_kernel
from .window_kernel import Reach
from .window_shape import WindowShape

# The sinks of a head and of its twin. The first takes nothing, and the second nearly all, so the ratio of
# their outputs gives the window's log-sum-exp, which vLLM's kernels do not return.
NO_SINK, HIGH_SINK = -1e4, LEVEL_RANGE + 6
LEVELS = "summary_levels"


def serve_in_vllm(attentions: Sequence[Any], shapes: Sequence[LayerShape | None], family: Family) -> None:
    """A shape is None for the family's own layer."""
    layers = []
    for attention, shape in zip(attentions, shapes, strict=True):
        if not isinstance(shape, WindowShape):
            shape = _own_shape(attention, shape, family)
            use_kernel(attention, _kernel)
        elif shape.first_tokens:
            raise ValueError("vLLM cannot keep a window's first tokens. Convert with --sink fitted.")
        attention.window_kernel = _kernel
        attention.register_forward_pre_hook(_pass_positions, with_kwargs=True)
        layers.append(shape)
    for index, attention in enumerate(attentions):
        attention.kernels = Kernels(attention, layers, index)


def _own_shape(attention: Any, shape: LayerShape | None, family: Family) -> SoftmaxShape:
    config = attention.config
    types, window = (
        getattr(config, k) if k in family.defaults else None for k in ("layer_types", "sliding_window")
    )
    window = window if not types or types[attention.layer_idx] == "sliding_attention" else None
    kv_heads = shape.cached_heads if shape else config.num_key_value_heads
    return SoftmaxShape(config.num_attention_heads, kv_heads, attention.head_dim, window)


def _pass_positions(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"attention_mask": kwargs["position_ids"]}


def _kernel(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, **_: Any
) -> tuple[Tensor, None]:
    return attention.kernels(attention, query, key, value, positions), None


def _indices(places: list[int], device: torch.device) -> Tensor:
    return nn.Buffer(torch.tensor(places, dtype=torch.long, device=device), persistent=False)


class Unit(nn.Module):
    """Some of this GPU's heads, in one of vLLM's kernels."""

    def __init__(
        self,
        kernel: nn.Module,
        heads: list[int],
        readers: list[int],
        sinks: Tensor | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.attn = kernel  # the backend's attention function looks for this name
        self.heads, self.readers = _indices(heads, device), _indices(readers, device)
        self.sinks = None if sinks is None else nn.Buffer(sinks, persistent=False)


class Kernels(nn.Module):
    """The backend takes this for a layer's attention, and gives it one kernel. It makes its own instead."""

    def __init__(self, attention: Any, layers: list[SoftmaxShape], index: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.scaling = attention.model_config, index, attention.scaling
        self.layers, self.shape = layers, layers[index]
        self.units: Any = nn.ModuleDict()
        self.is_twinned = isinstance(self.shape, WindowShape) and self.shape.summary
        self.owner = [attention]  # in a list, so that it is not taken for a part of this module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "attn":
            self._divide(value)
        else:
            super().__setattr__(name, value)

    def forward(self, attention: Any, query: Tensor, key: Tensor, value: Tensor, positions: Tensor) -> Tensor:
        """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
        attend = ALL_ATTENTION_FUNCTIONS["vllm"]  # the backend looks for this line in the source
        outputs = []
        if completes := self.is_twinned and self.count > 0:
            summary: Any = summary_of(attention, slice(self.first_row, self.first_row + self.count))
            # Keys are moved so that each log-sum-exp is near a known level, below the twin's sink.
            centres = (summary.centres if isinstance(summary, FittedSummary) else summary.first_keys)[
                :: self.each
            ]
            moves = centres.new_zeros(key.shape[1], key.shape[3]).index_copy(0, self.windowed_heads, centres)
            key = key - moves[:, None]
        for unit in self.units.values():
            heads = query[:, unit.readers], key[:, unit.heads], value[:, unit.heads]
            mixed, _ = attend(unit, *heads, None, scaling=self.scaling)
            outputs.append(mixed.view(query.shape[2], -1, self.shape.head_dim))
        mixed = torch.cat(outputs, dim=1)[None]
        if not completes:
            return mixed[:, :, self.order]
        plain, damped = (mixed[:, :, twin : 2 * self.count : 2].transpose(1, 2) for twin in (0, 1))
        ratio = damped.float().abs().sum(dim=3) / plain.float().abs().sum(dim=3).clamp(min=1e-20)
        high = (
            (summary.levels + HIGH_SINK).float()[:, None] if isinstance(summary, FittedSummary) else HIGH_SINK
        )
        evicted = Reach(self.shape.window or 0).evicted(positions)
        seen = Seen(
            query[:, self.windowed_readers] * self.scaling,
            plain,
            high + ratio.clamp(1e-37, 1 - 1e-6).logit(),
            evicted,
        )
        seen = seen._replace(total=seen.total + seen.logits(centres.repeat_interleave(self.each, dim=0)))
        return mixed[:, :, self.order].index_copy(
            2, self.windowed_readers, summary.completed(seen).transpose(1, 2)
        )

    def _divide(self, given: Any) -> None:
        # An import statement would make transformers demand vLLM of everyone who loads the checkpoint.
        served, group = (
            import_module("vllm.config").get_current_vllm_config(),
            import_module("vllm.distributed").get_tp_group(),
        )
        del served.compilation_config.static_forward_context[given.layer_name]
        shape, gpus, context, device = (
            self.shape,
            group.world_size,
            served.model_config.max_model_len,
            served.device_config.device,
        )
        sizes = best_units(self.layers, context, gpus) if is_divided(self.layers) else None
        own, order = heads_on(shape, group.rank_in_group, gpus), dict[int, int]()
        self.each = each = shape.query_heads // gpus // len(own)
        first_reader = group.rank_in_group * shape.query_heads // gpus
        for place, (heads, most) in enumerate(zip(shape.groups, most_on_a_gpu(shape, gpus), strict=True)):
            is_windowed, mine = (
                isinstance(shape, WindowShape) and not place,
                [h - own.start for h in heads.heads if h in own],
            )
            size = most if sizes is None else sizes.windowed if is_windowed else sizes.others
            copies, readers = (
                2 if is_windowed and self.is_twinned else 1,
                [h * each + n for h in mine for n in range(each)],
            )
            done = sum(len(unit.readers) for unit in self.units.values())
            order |= {reader: done + copies * n for n, reader in enumerate(readers)}
            if is_windowed:
                self.count, self.first_row = (
                    len(readers),
                    sum(n < first_reader for n in shape.readers(heads.heads)),
                )
                self.windowed_heads, self.windowed_readers = _indices(mine, device), _indices(readers, device)
            filled = mine + [0] * (rounded_up(most, size) - len(mine))
            for start in range(0, len(filled), size):
                self._add_unit(given, served, filled[start : start + size], copies, window_of(heads, context))
        self.order = _indices([order[reader] for reader in sorted(order)], device)
        self._load_sinks(device, served.model_config.dtype)

    def _add_unit(self, given: Any, served: Any, heads: list[int], copies: int, window: int | None) -> None:
        name, device, sinks = f"unit{len(self.units)}", served.device_config.device, None
        readers = [head * self.each + n for head in heads for n in range(self.each) for _ in range(copies)]
        if copies > 1 or hasattr(self.owner[0], SINK_LOGITS):
            pairs = [NO_SINK, HIGH_SINK] * len(readers)
            sinks = torch.tensor(pairs[: len(readers)], dtype=served.model_config.dtype, device=device)
        cache = copy(served.cache_config)
        cache.sliding_window = None  # or it would stand for the window of a kernel that has none
        kernel = type(given)(
            len(readers),
            self.shape.head_dim,
            self.scaling,
            len(heads),
            cache_config=cache,
            quant_config=served.quant_config,
            logits_soft_cap=getattr(self.config, "attn_logit_softcapping", None),
            per_layer_sliding_window=window,
            prefix=f"{given.layer_name.removesuffix('.attn')}.units.{name}.attn",
            **{} if sinks is None else {"sinks": sinks},
        )
        in_triton = kernel.attn_backend.get_name() == "TRITON_ATTN" and kernel.kv_cache_dtype.startswith(
            "fp8"
        )
        if copies > 1 and (served.model_config.dtype == torch.float16 or in_triton):
            raise ValueError(
                "This model's summaries would underflow in float16, or in an FP8 cache on this GPU. "
                "Serve it with --dtype bfloat16, and 8 bits as --kv-cache-dtype int8_per_token_head."
            )
        self.units[name] = Unit(kernel, heads, readers, sinks, device)

    def _load_sinks(self, device: torch.device, dtype: torch.dtype) -> None:
        """The kernels hold their sinks already, so they are filled in as the weights arrive."""
        attention = self.owner.pop()

        def load(parameter: Tensor, loaded: Tensor) -> None:
            parameter.data.copy_(loaded)
            rows = parameter.data[self.first_row : self.first_row + self.count]
            for unit in (unit for unit in self.units.values() if unit.sinks is not None):
                sinks = unit.sinks[1::2] if self.is_twinned else unit.sinks
                own, rows = rows[: len(sinks)], rows[len(sinks) :]
                sinks[: len(own)] = own + HIGH_SINK if self.is_twinned else own

        for name in (name for name in (LEVELS, "summary_centres", SINK_LOGITS) if hasattr(attention, name)):
            parameter: Any = nn.Parameter(
                torch.zeros(getattr(attention, name).shape, dtype=dtype, device=device), False
            )
            if name != "summary_centres":
                parameter.weight_loader = load
            setattr(attention, name, parameter)
