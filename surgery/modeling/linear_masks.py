"""Tell linear layers where padding and packed sequences lie, which no stock forward pass does."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def supply_masks(
    base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Runs before the base model, which hands unknown keyword arguments on to every attention module."""
    if len(args) > 1:
        kwargs = kwargs | dict(
            zip(list(inspect.signature(base.forward).parameters)[1:], args[1:], strict=False)
        )
        args = args[:1]
    inputs = next(
        (t for t in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None), None
    )
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if inputs is None:
        return args, kwargs
    batch, tokens = inputs.shape[:2]
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError(
                "A model with linear-attention layers takes only a [batch, tokens] attention_mask."
            )
        if not (real := mask[:, -tokens:].bool()).all():
            kwargs = kwargs | {"real_tokens": real}
    elif positions is not None and tokens > 1:
        starts = positions.diff(prepend=positions[:, :1] - 1) != 1
        if starts.any():
            kwargs = kwargs | {"sequence_starts": starts.expand(batch, -1)}
    if all(layer["kind"] == "linear" for layer in base.config.surgery["layers"]):  # type: ignore[union-attr,index]
        # A 4-D mask stops transformers from building one of [tokens, context], which nothing would read.
        kwargs = kwargs | {
            "attention_mask": torch.ones(batch, 1, 1, 1, dtype=torch.bool, device=inputs.device)
        }
    return args, kwargs


def keep_padding_mask(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """For a static cache, `generate` would expand the mask before `supply_masks` could read it."""
    return attention_mask
