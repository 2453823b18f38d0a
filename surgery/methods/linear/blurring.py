"""A cheap stand-in for a linear layer, by which layers are chosen."""

import torch
from torch import Tensor

from surgery.inference.call import Heads, attention_from

NEAR, BLOCK = 8, 128


def blurred_heads(heads: Heads) -> Tensor:
    """Attention to the first token and the last few is kept, and the rest is spread evenly.

    A decaying state can do about that much.
    """
    query, key, value = heads.query.float() * heads.scaling, heads.key.float(), heads.value.float()
    tokens, outputs = key.shape[2], []
    for start in range(tokens - query.shape[2], tokens, BLOCK):
        rows = torch.arange(start, stop := min(tokens, start + BLOCK), device=key.device)
        block, places = query[:, :, rows - tokens], torch.arange(stop, device=key.device)
        visible = heads.visible(rows)[:, :stop]
        far = visible & (rows[:, None] - places >= NEAR) & (places > 0)
        logits = block.reshape(*key.shape[:2], -1, key.shape[3]) @ key[:, :, :stop].mT
        attention = attention_from(logits.unflatten(2, (-1, len(rows))), visible, heads.cap)

        near = places[(visible & ~far).any(dim=0)]
        kept = attention[..., near] * ~far[:, near]  # [batch, kv_heads, readers, rows, near]
        even = (far / far.sum(dim=1, keepdim=True).clamp(min=1)) @ value[:, :, :stop]
        mixed = kept @ value[:, :, None, near] + (1 - kept.sum(dim=-1, keepdim=True)) * even[:, :, None]
        outputs.append(mixed.flatten(1, 2).transpose(1, 2))
    return torch.cat(outputs, dim=1).to(heads.value.dtype)
