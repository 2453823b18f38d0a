"""Windowed layers in vLLM's Transformers backend, which supplies their kernel and their cache."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .grouped_attention import rotate
from .layer_shape import LayerShape
from .softmax_shape import SINK_LOGITS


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
        if windowed.window_shape.first_tokens:
            raise ValueError("vLLM cannot keep a window's first tokens. Refit the model with --sink logit.")
        self.config, self.layer_idx = windowed.model_config, windowed.layer_idx
        self.head_dim, self.scaling, self.window = (
            windowed.head_dim,
            windowed.scaling,
            windowed.window_shape.window,
        )
        self.q_proj, self.k_proj, self.v_proj = windowed.q_proj, windowed.k_proj, windowed.v_proj
        self.o_proj, self.sinks = windowed.o_proj, getattr(windowed, SINK_LOGITS, None)
        self.q_norm, self.k_norm = (getattr(windowed, name, nn.Identity()) for name in ("q_norm", "k_norm"))

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, None]:
        if getattr(getattr(self, "attn", None), "sliding_window", self.window) != self.window:
            raise ValueError("This vLLM did not give the layer its window, so its output would be wrong.")
        by_head = (*hidden_states.shape[:2], -1, self.head_dim)
        query = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)
        key = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        value = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        cos, sin = position_embeddings
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        attend = ALL_ATTENTION_FUNCTIONS["vllm"]
        mixed, _ = attend(self, query, key, value, None, scaling=self.scaling, s_aux=self.sinks)
        return self.o_proj(mixed.reshape(*hidden_states.shape[:2], -1)), None
