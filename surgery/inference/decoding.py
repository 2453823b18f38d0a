"""Decode with a cache, and measure that cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

Advance = Callable[[Tensor, Any], tuple[Tensor, Any]]  # as `advance`, for one model


@torch.no_grad()
def advance(model: PreTrainedModel, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """Feed [batch, n] tokens. Returns the next token's logits and the grown cache."""
    name = cache_argument(model)
    output = model(tokens.to(model.device), use_cache=True, logits_to_keep=1, **{name: cache})
    return output.logits[:, -1], output[name]


class Seq2SeqDecoder:
    """`advance` for an encoder-decoder. Without a cache, it encodes `source` first."""

    def __init__(self, model: PreTrainedModel, source: Tensor) -> None:
        self._model, self._source = model, source.to(model.device)

    @torch.no_grad()
    def __call__(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        model, name = self._model, cache_argument(self._model)
        if cache is None:
            self._encoded = model.encoder(self._source)
        inputs = {"decoder_input_ids": tokens.to(model.device), "encoder_outputs": self._encoded, name: cache}
        output = model(**inputs, use_cache=True)
        return output.logits[:, -1], output[name]


def cache_argument(model: PreTrainedModel) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def cache_bytes(cache: Any) -> int:
    """Every floating-point tensor that the cache's layers hold, whatever it is called."""
    held = [value for layer in cache.layers for value in vars(layer).values()]
    return sum(value.nbytes for value in held if isinstance(value, Tensor) and value.is_floating_point())


def measure_cache(model: PreTrainedModel) -> tuple[int, int]:
    """One sequence's growth for each token, below any sliding window, and its fixed part."""
    token = torch.zeros(1, 1, dtype=torch.long)
    _, cache = advance(model, token)
    first = cache_bytes(cache)
    growth = cache_bytes(advance(model, token, cache)[1]) - first
    return growth, first - growth


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those that an engine would stop at."""
    stated = model.generation_config.eos_token_id
    return sorted({*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None})


def greedy(model: Any, prompts: list[list[int]], count: int, stops: list[int]) -> list[list[int]]:
    """Each prompt's continuation, with the token that stopped it.

    The model's own generation settings are ignored, since a repetition penalty would hide loops.
    """
    width, pad, own = max(map(len, prompts)), next(iter(stops), 0), model.generation_config
    tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(width) >= width - torch.tensor(list(map(len, prompts)))[:, None]
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=pad)
    try:
        written = model.generate(
            input_ids=tokens, attention_mask=mask.to(tokens), max_new_tokens=count, use_cache=True
        )
    finally:
        model.generation_config = own
    rows = written[:, width:].tolist()
    return [
        row[: next((place + 1 for place, token in enumerate(row) if token in stops), None)] for row in rows
    ]
