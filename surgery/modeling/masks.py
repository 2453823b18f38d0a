"""Tell attention where padding and packed sequences lie, when the stock forward pass does not."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StaticLayer

from .grouped_attention import CACHE_NAMES, require_causal

Call = tuple[tuple[Any, ...], dict[str, Any]]
MASKS = "real_tokens", "sequence_starts"


def supply_masks(reads_mask: bool, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Runs before the base model, which hands unknown keyword arguments on to every attention module."""
    require_causal(kwargs)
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
    cache = next((kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None), None)
    masks = _masks(reads_mask, inputs, mask, positions, cache)
    return args, kwargs | {name: masks[place] for place, name in enumerate(("attention_mask", *MASKS))}


@torch.fx.wrap  # quantisers trace the model, and cannot follow a branch on a tensor
def _masks(
    reads_mask: bool, inputs: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The base model's mask, the real tokens if any are padding, and the starts of packed sequences."""
    (batch, tokens), real, starts = inputs.shape[:2], None, None
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError(
                "A model with linear or windowed layers takes only a [batch, tokens] attention_mask."
            )
        real = None if mask[:, -tokens:].all() else mask[:, -tokens:].bool()
    elif _is_static(cache):
        # Given no mask, transformers would let a single query read the empty slots.
        mask = torch.ones(batch, int(cache.get_seq_length()) + tokens, dtype=torch.long, device=inputs.device)
    elif (starts := _sequence_starts(positions)) is not None:
        starts = starts.expand(batch, -1)
    if not reads_mask:
        # A 4-D mask stops transformers from building one of [tokens, context], which nothing would read.
        mask = torch.ones(batch, 1, 1, 1, dtype=torch.bool, device=inputs.device)
    return mask, real, starts


def supply_images(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """In Gemma 3, the tokens of one image all see each other. Each image gets a number, and text gets -1."""
    if (types := kwargs.get("token_type_ids")) is None or not (is_image := types == 1).any():
        return args, kwargs
    return args, kwargs | {"images": (~is_image).cumsum(dim=1).where(is_image, -1)}


def _is_static(cache: Any) -> bool:
    return any(isinstance(layer, StaticLayer) for layer in getattr(cache, "layers", ()))


def carry_masks_through(block: nn.Module, attention: nn.Module) -> None:
    """For a block that drops unknown arguments: they are passed in place of the unused mask."""

    def wrap(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return args, kwargs | {"attention_mask": {name: kwargs.get(name) for name in MASKS}}

    def unwrap(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return args, kwargs | kwargs["attention_mask"]

    block.register_forward_pre_hook(wrap, with_kwargs=True)
    attention.register_forward_pre_hook(unwrap, with_kwargs=True, prepend=True)


def mask_packed_sequences(attention: nn.Module) -> None:
    """Mask packed sequences from each other."""

    def masked(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        positions = kwargs.get("position_ids")
        cached = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
        # OPT gives padding the position -1, and a padded batch is not a packed one.
        if cached or (starts := _sequence_starts(positions)) is None or (kwargs["position_ids"] < 0).any():
            return args, kwargs
        sequence, mask = starts.cumsum(dim=1), kwargs.get("attention_mask")
        same = sequence[:, None, :, None] == sequence[:, None, None, :]
        if mask is None or mask.dtype == torch.bool:
            mask = same.tril() if mask is None else mask & same
        else:
            mask = torch.where(same, mask, torch.finfo(mask.dtype).min)
        return args, kwargs | {"attention_mask": mask}

    attention.register_forward_pre_hook(masked, with_kwargs=True)


def _sequence_starts(positions: Tensor | None) -> Tensor | None:
    if positions is not None and positions.ndim == 3:  # M-RoPE's three axes may follow the text's own
        positions = positions[0] if len(positions) == 4 else None
    if positions is None or positions.shape[1] < 2:
        return None
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return starts if starts.any() else None


def keep_padding_mask(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """For a static cache, `generate` would expand the mask before `supply_masks` could read it."""
    return attention_mask
