"""A cheap stand-in for a linear layer, by which layers are ranked."""

import torch
from torch import Tensor

from surgery.calibration.call import AttentionCall, attention_from

NEAR = 8


def blurred_heads(call: AttentionCall) -> Tensor:
    """Attention to the first token and the last few is kept, and the rest is spread evenly.

    A decaying state can do about that much. Returns [tokens, heads x head_dim].
    """
    heads, length, _ = call.query.shape
    key, value = (t.float().repeat_interleave(heads // len(t), dim=0) for t in (call.key, call.value))
    positions = torch.arange(length, device=key.device)
    distance = positions[:, None] - positions
    visible = distance >= 0 if call.visible is None else call.visible
    attention = attention_from(call.query.float() * call.scaling @ key.mT, visible, call.cap)
    far = visible & (distance >= NEAR) & (positions > 0)
    even = (attention * far).sum(dim=-1, keepdim=True) / far.sum(dim=-1, keepdim=True).clamp(min=1)
    return (torch.where(far, even, attention) @ value).transpose(0, 1).flatten(1)
