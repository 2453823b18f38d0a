"""What stands in for the tokens that have left a window. It joins the window's result after the kernel."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

# How far a window's log-sum-exp counts from its usual level, in nats. vLLM can recover no wider range.
LEVEL_RANGE = 32.0


class Seen(NamedTuple):
    """Attention within a window."""

    query: Tensor  # [batch, heads, queries, head_dim], times the scale of the logits
    output: Tensor  # like `query`
    total: Tensor  # [batch, heads, queries]: the log-sum-exp of its logits
    evicted: Tensor  # [batch or 1, queries]: n, the count of earlier tokens that it does not see

    @property
    def log_evicted(self) -> Tensor:
        return self.evicted[:, None].clamp(min=1).float().log()

    def logits(self, keys: Tensor) -> Tensor:
        """On one key for each head. It is no matrix product, which autocast would round."""
        return (self.query.float() * keys.float()[:, None]).sum(dim=3)

    def beside(self, total: Tensor, *others: tuple[Tensor, Tensor]) -> Tensor:
        """The output when more keys join the softmax, each as its logits and values, once n is above 0."""
        joining = (logits.masked_fill(self.evicted[:, None] < 1, -torch.inf) for logits, _ in others)
        own, *shares = (
            torch.stack(torch.broadcast_tensors(total, *joining))
            .softmax(dim=0)[..., None]
            .to(self.output.dtype)
        )
        mixed = own * self.output
        for share, (_, values) in zip(shares, others, strict=True):
            mixed = mixed.addcmul(share, values.to(mixed.dtype))
        return mixed


class Summary(NamedTuple):
    """One key of logit `logits + slopes log n`, with a constant value. A constant first token may join it."""

    logits: Tensor  # [heads]
    slopes: Tensor  # [heads]
    values: Tensor  # [heads, head_dim]
    first_keys: Tensor | None = None  # [heads, head_dim]
    first_values: Tensor | None = None

    def completed(self, seen: Seen) -> Tensor:
        logits = self.logits.float()[:, None] + self.slopes.float()[:, None] * seen.log_evicted
        others = [(logits, self.values[:, None])]
        if self.first_keys is not None and self.first_values is not None:
            others.append((seen.logits(self.first_keys), self.first_values[:, None]))
        return seen.beside(seen.total, *others)


class FittedSummary(NamedTuple):
    """A constant first token, and a key whose logit and value follow the query and the window's result.

    Logits are measured from `levels` above the query's logit on `centres`, so that 16 bits hold them.
    """

    centres: Tensor  # [heads, head_dim]: the mean key, the same for all who read one K/V head
    levels: Tensor  # [heads]: the window's usual log-sum-exp above it
    first_keys: Tensor  # [heads, head_dim], less the centre
    first_values: Tensor
    logits: Tensor  # [heads]
    slopes: Tensor  # [heads], by log n
    gains: Tensor  # [heads], by the window's log-sum-exp
    keys: Tensor  # [heads, head_dim]
    values: Tensor
    query_maps: Tensor  # [heads, head_dim, head_dim], to the value
    output_maps: Tensor

    def relative(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """The window's log-sum-exp, and the first token's logits."""
        levels = self.levels.float()[:, None]
        total = (seen.total - seen.logits(self.centres) - levels).clamp(-LEVEL_RANGE, LEVEL_RANGE)
        return total, seen.logits(self.first_keys) - levels

    def completed(self, seen: Seen) -> Tensor:
        (total, first), dtype = self.relative(seen), seen.output.dtype
        bias, slopes, gains = (each.float()[:, None] for each in (self.logits, self.slopes, self.gains))
        logits = bias + slopes * seen.log_evicted + gains * total + seen.logits(self.keys)
        mapped = partial(torch.einsum, "bhqd,hde->bhqe")  # `@` would copy the maps for each sequence
        values = mapped(seen.query.to(dtype), self.query_maps.to(dtype))
        values = values + mapped(seen.output, self.output_maps.to(dtype))
        values = values + self.values[:, None].to(values.dtype)
        return seen.beside(total, (first, self.first_values[:, None]), (logits, values))
