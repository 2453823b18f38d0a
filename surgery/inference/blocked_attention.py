"""Causal attention as plain matrix products over blocks of queries, for long texts on a CPU in bfloat16.

There torch's fused kernel may miss the hardware's bfloat16 products, and take twice as long. Logits are
rounded to bfloat16, as in transformers' eager attention.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 256


def _weights(query: Tensor, key: Tensor) -> Iterator[tuple[tuple[int, int, slice], tuple[int, int, slice], Tensor]]:
    """For each head's blocks: where its queries lie, where its keys lie, and their attention."""
    later = query.new_full((BLOCK, BLOCK), -torch.inf).triu(1)
    for row in range(len(query)):
        for head in range(query.shape[1]):
            for start in range(0, query.shape[2], BLOCK):
                own = row, head, slice(start, start + BLOCK)
                seen = row, head * key.shape[1] // query.shape[1], slice(start + BLOCK)
                logits = query[own] @ key[seen].T
                logits[:, start:] += later[: len(logits), : len(logits)]
                yield own, seen, logits.softmax(dim=1)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        for own, seen, weights in _weights(query, key):
            output[own] = weights @ value[seen]
        context.save_for_backward(query, key, value)
        return output

    @staticmethod
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor, ...]:
        query, key, value = context.saved_tensors
        by_query, by_key, by_value = (torch.zeros_like(each, dtype=torch.float32) for each in (query, key, value))
        by_output = by_output.contiguous()
        for own, seen, weights in _weights(query, key):
            by_value[seen] += (by_output[own].T @ weights).T
            by_logits = torch.ops.aten._softmax_backward_data(by_output[own] @ value[seen].T, weights, 1, weights.dtype)
            by_query[own] = by_logits @ key[seen]
            by_key[seen] += (query[own].T @ by_logits).T
        return by_query, by_key, by_value


def blocked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Of scaled queries. All are [batch, heads, tokens, head_dim], and the gradient holds no attention."""
    return _Blocked.apply(*(each.to(value.dtype).contiguous() for each in (query, key, value)))  # type: ignore[no-untyped-call]
