"""Windowed layers in vLLM's Transformers backend, which supplies their kernel and their cache."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .grouped_attention import rotate
from .layer_shape import LayerShape
from .softmax_shape import SINK_LOGITS
from .window_kernel import Reach, Summary
from .window_shape import VLLM_WIDENING

# A shift of the logits is written in base 8, from this unit down. Even FP8 holds the digits and the units.
LARGEST_UNIT, BASE, DIGITS = 256.0, 8, 6
LARGEST_SHIFT = 128.0  # in nats. It leaves the sink nothing


def state_windows(config: Any, shapes: list[LayerShape | None]) -> None:
    """vLLM reads these keys once the model is built. In config.json, they would mislead the stock code."""
    windows = [shape.sliding_window if shape else None for shape in shapes]
    config.layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
    config.sliding_window = max(filter(None, windows))


class VllmWindow(nn.Module):
    """Takes a windowed module's weights. vLLM finds the scale and the sinks in the source of `forward`."""

    is_causal = True

    def __init__(self, windowed: Any) -> None:
        super().__init__()
        self.config, self.layer_idx = windowed.model_config, windowed.layer_idx
        self.head_dim, self.scaling = windowed.head_dim, windowed.scaling
        self.window = windowed.window_shape.window
        self.q_proj, self.k_proj, self.v_proj = windowed.q_proj, windowed.k_proj, windowed.v_proj
        self.o_proj, self.sinks = windowed.o_proj, getattr(windowed, SINK_LOGITS, None)
        self.q_norm, self.k_norm = (getattr(windowed, name, nn.Identity()) for name in ("q_norm", "k_norm"))

    def _heads(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Queries, keys and values, [batch, heads, tokens, head_dim]."""
        if getattr(getattr(self, "attn", None), "sliding_window", self.window) != self.window:
            raise ValueError("This vLLM did not give the layer its window, so its output would be wrong.")
        by_head = (*hidden_states.shape[:2], -1, self.head_dim)
        query = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)
        key = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        value = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        return rotate(query, *position_embeddings), rotate(key, *position_embeddings), value

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, None]:
        query, key, value = self._heads(hidden_states, position_embeddings)
        attend = ALL_ATTENTION_FUNCTIONS["vllm"]
        mixed, _ = attend(self, query, key, value, None, scaling=self.scaling, s_aux=self.sinks)
        return self.o_proj(mixed.reshape(*hidden_states.shape[:2], -1)), None


class VllmSummarisedWindow(VllmWindow):
    """The kernel has only a fixed sink logit, of value 0, and the summary's logit differs for each query.

    So heads are padded. Spare dimensions of the queries and keys shift the window's logits, which is the same
    as moving the sink's. A spare dimension of the values is 1, and returns the window's share of attention.
    """

    def __init__(self, windowed: Any) -> None:
        super().__init__(windowed)
        self.summary_logits, self.summary_slopes = windowed.summary_logits, windowed.summary_slopes
        self.summary_values = windowed.summary_values
        self.first_keys, self.first_values = windowed.first_keys, windowed.first_values
        # An import statement would make transformers demand vLLM of everyone who loads the checkpoint.
        self.rank = import_module("vllm.distributed").get_tensor_model_parallel_rank()

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, None]:
        query, key, value = self._heads(hidden_states, position_embeddings)
        # Of these weights, vLLM divides only the sinks among its GPUs.
        own = slice(self.rank * query.shape[1], (self.rank + 1) * query.shape[1])
        others = self.summary_slopes, self.summary_values, self.first_keys, self.first_values
        summary = Summary(self.summary_logits, *(each[own] for each in others))
        evicted = Reach(self.window).evicted(kwargs["position_ids"])
        logits, values = summary.seen_by(query, self.scaling, evicted)
        shift = (summary.logits[:, None] - logits).clamp(-LARGEST_SHIFT, LARGEST_SHIFT) / self.scaling
        units = LARGEST_UNIT / BASE ** torch.arange(DIGITS, device=query.device)
        digits = (shift[..., None] / units).round()
        digits = digits - BASE * F.pad(digits[..., :-1], (1, 0))

        attend = ALL_ATTENTION_FUNCTIONS["vllm"]
        padded = (
            self._padded(query, digits),
            self._padded(key, units),
            self._padded(value, torch.ones_like(units)),
        )
        mixed, _ = attend(self, *padded, None, scaling=self.scaling, s_aux=self.summary_logits)
        mixed = mixed.view(*hidden_states.shape[:2], query.shape[1], -1)
        share = (1 - mixed[..., self.head_dim, None]) * (evicted > 0)[..., None, None]
        mixed = mixed[..., : self.head_dim] + share * values.transpose(1, 2).to(mixed)
        return self.o_proj(mixed.flatten(2)), None

    def _padded(self, heads: Tensor, spare: Tensor) -> Tensor:
        spare = spare.to(heads).expand(*heads.shape[:3], -1)
        return F.pad(torch.cat([heads, spare], dim=3), (0, (VLLM_WIDENING - 1) * self.head_dim - DIGITS))


def for_vllm(windowed: Any) -> VllmWindow:
    if windowed.window_shape.first_tokens:
        raise ValueError("vLLM cannot keep a window's first tokens. Refit the model with --sink logit.")
    return (VllmSummarisedWindow if windowed.window_shape.summary else VllmWindow)(windowed)
