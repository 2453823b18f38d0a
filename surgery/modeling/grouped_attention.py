"""Grouped-query attention (Ainslie et al., 2023), for families that have no K/V head count."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

CACHE_NAMES = "cache", "past_key_values", "layer_past"


def find_cache(arguments: dict[str, Any]) -> Any:
    """Take the cache out of a block's keyword arguments. Its name depends on the family and the version."""
    found = [arguments.pop(name, None) for name in CACHE_NAMES]
    cache = next((candidate for candidate in found if candidate is not None), None)
    if cache is None and arguments.get("use_cache") and not torch.is_grad_enabled():
        raise RuntimeError("use_cache is set, but this transformers passes its cache under an unknown name.")
    if cache is not None and not hasattr(cache, "layers"):
        raise ValueError("This model's own attention cannot use a paged cache, as `generate_batch` does.")
    return cache


def require_causal(arguments: dict[str, Any]) -> None:
    if arguments.get("is_causal") is False:
        raise ValueError("Linear, latent and windowed layers cannot read in both directions.")


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the leading dimensions of [batch, heads, tokens, head_dim], pairing each i with i + half."""
    half = cos.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    real, imaginary, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin, rest], dim=-1)


def group_t5_attention(attention: Any, kv_heads: int) -> None:
    """T5's own module serves, with narrower K and V. Of its kernels, only SDPA shares them among queries."""
    for name in "kv":
        narrower = nn.Linear(attention.d_model, kv_heads * attention.key_value_proj_dim, bias=False)
        setattr(attention, name, narrower)
    attention.num_key_value_groups = attention.n_heads // kv_heads
    attention.config = copy(attention.config)
    attention.config._attn_implementation = "sdpa"


class GroupedAttention(nn.Module):
    is_causal = True

    def __init__(
        self,
        config: PreTrainedConfig,
        layer_idx: int,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool,
        scaling: float,
        attention_dropout: float,
        output_dropout: float,
    ) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.head_dim = head_dim
        self.num_key_value_groups = query_heads // kv_heads  # transformers' name for queries per K/V head
        self.scaling = scaling
        self.attention_dropout = attention_dropout
        self.q_proj = nn.Linear(config.hidden_size, query_heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(query_heads * head_dim, config.hidden_size, bias=bias)
        self.output_dropout = nn.Dropout(output_dropout)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = (  # [batch, heads, tokens, head_dim]
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if position_embeddings is not None:
            query, key = rotate(query, *position_embeddings), rotate(key, *position_embeddings)
        if (cache := find_cache(kwargs)) is not None:
            key, value = cache.update(key, value, self.layer_idx)

        dropout = self.attention_dropout if self.training else 0.0
        implementation = self.config._attn_implementation
        if implementation in ("sdpa", "eager") and query.shape[2] == 1:
            # A group's queries are passed as tokens, so each shared head is read once, in place.
            grouped = query.reshape(*key.shape[:2], -1, self.head_dim)
            mixed = F.scaled_dot_product_attention(
                grouped, key, value, attention_mask, dropout, scale=self.scaling
            )
            weights = None
        else:
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention_forward)
            mixed, weights = attend(
                self, query, key, value, attention_mask, scaling=self.scaling, dropout=dropout, **kwargs
            )
        return self.output_dropout(self.o_proj(mixed.reshape(*hidden_states.shape[:2], -1))), weights
