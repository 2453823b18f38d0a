"""Multi-head latent attention (DeepSeek-AI, 2024). All heads read one cached latent and rotary key."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .grouped_attention import find_cache, require_causal, rotate
from .latent_shape import BUFFERS, LatentShape

EPSILON = 1e-6  # as in transformers' DeepSeek-V3


class LatentAttention(nn.Module):
    """A head's query is its rotary part, followed by its position-free part."""

    config: Any = None  # the model's

    def __init__(
        self, hidden: int, layer_idx: int, shape: LatentShape, scaling: float, interleaved: bool = False
    ) -> None:
        super().__init__()
        self.layer_idx, self.shape, self.scaling = layer_idx, shape, scaling
        self._columns_a_frequency = 2 if interleaved else 1  # in the model's tables of cos and sin
        sizes = shape.tensor_shapes(hidden)
        for name, size in sizes.items():
            module = name.removesuffix(".weight")
            if name in BUFFERS:
                self.register_buffer(name, torch.zeros(size))
            elif module != name:
                setattr(self, module, nn.Linear(size[1], size[0], bias=f"{module}.bias" in sizes))

    def __getattr__(self, name: str) -> Any:  # tells a type checker that the names above exist
        return super().__getattr__(name)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        shape, tokens = self.shape, hidden_states.shape[1]
        if self.config and re.search("flash|flex|paged", str(self.config._attn_implementation)):
            raise ValueError('Load a model with latent attention with attn_implementation="sdpa" or "eager".')
        require_causal(kwargs)
        query = self._by_head(self.q_proj(hidden_states))
        latent = self.latent_proj(hidden_states)[:, None]  # [batch, 1, tokens, latent_dim]
        if shape.normed:
            normed = F.rms_norm(latent.float(), latent.shape[-1:], eps=EPSILON)
            latent = (normed * self.latent_gain).to(latent)
        rotary = latent[..., :0]
        if shape.rope_dim and position_embeddings is not None:
            columns = (self.rope_frequencies.round().long() * self._columns_a_frequency).repeat(2)
            cos, sin = (table[..., columns] for table in position_embeddings)
            query = rotate(query, cos, sin).to(latent)
            rotary = rotate(self.rope_proj(hidden_states)[:, None], cos, sin).to(latent)
        if (cache := find_cache(kwargs)) is not None:
            latent, rotary = cache.update(latent, rotary, self.layer_idx)
        # Past about a head's size in new tokens, rebuilding keys and values is the lesser work.
        few = tokens == 1 or (attention_mask is not None and tokens < min(shape.head_dim, latent.shape[2]))
        absorbs = few and cache is not None and _is_plain(self.k_up_proj) and _is_plain(self.v_up_proj)
        attend = self.absorbed if absorbs else self.rebuilt
        return self.o_proj(attend(query, latent, rotary, attention_mask).transpose(1, 2).flatten(2)), None

    def rebuilt(self, query: Tensor, latent: Tensor, rotary: Tensor, mask: Tensor | None) -> Tensor:
        """Ordinary attention, on every head's keys and values. Returns [batch, heads, tokens, head_dim]."""
        key, value = (self._by_head(up(latent[:, 0])) for up in (self.k_up_proj, self.v_up_proj))
        key = torch.cat([rotary.expand(-1, key.shape[1], -1, -1), key], dim=-1)
        value = F.pad(value, (0, self.shape.rope_dim))  # the fused kernels want one size for both
        causal = mask is None and query.shape[2] > 1
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=self.scaling)
        return mixed[..., : self.shape.head_dim]

    def absorbed(self, query: Tensor, latent: Tensor, rotary: Tensor, mask: Tensor | None) -> Tensor:
        """The same, with the up-projections moved onto the queries and the result: the cache is only read."""
        shape = self.shape
        keys, values = (
            up.weight.view(shape.query_heads, shape.head_dim, -1) for up in (self.k_up_proj, self.v_up_proj)
        )
        rotated, free = (query * self.scaling).split([shape.rope_dim, shape.head_dim], dim=-1)
        # The cache is the left operand, since a CPU in 16 bits would repack all of a right one.
        scores = latent[:, 0] @ torch.einsum("bhtd,hdr->brht", free, keys).flatten(2)
        if shape.rope_dim:
            scores = scores.baddbmm(rotary[:, 0], rotated.flatten(1, 2).mT)
        scores = scores.mT.unflatten(1, query.shape[1:3])
        if mask is not None:
            lowest = torch.finfo(scores.dtype).min
            scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(dim=-1, dtype=torch.float32).to(latent)
        gathered = (weights.flatten(1, 2) @ latent[:, 0]).unflatten(1, query.shape[1:3])
        mixed = torch.einsum("bhtr,hdr->bhtd", gathered, values)
        return mixed + self.v_up_proj.bias.view(shape.query_heads, 1, -1) if shape.bias else mixed

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (self.shape.query_heads, -1)).transpose(1, 2)


def _is_plain(module: Any) -> bool:
    """Whether its weight says all that it does. An adapter, a quantiser or offloading acts only in a call."""
    patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and not patched
