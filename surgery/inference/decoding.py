"""Decode with a cache, and measure that cache."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from surgery.architecture.cache_size import CacheSize
from surgery.common.progress import track
from surgery.errors import SurgeryError
from surgery.inference.reserved_cache import keep_room

CHUNK_TOKENS = 1024
Advance = Callable[[Tensor, Any], tuple[Tensor, Any]]  # as `advance`, for one model


@contextmanager
def attention_wrapped(kernel: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Every call of that attention function of transformers goes to `wrapper`, which is given it first."""
    stock = ALL_ATTENTION_FUNCTIONS[kernel]
    ALL_ATTENTION_FUNCTIONS[kernel] = partial(wrapper, stock)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS[kernel] = stock


@contextmanager
def shared_heads_read_once() -> Iterator[None]:
    """While decoding, a group's queries are passed to SDPA as tokens. A CPU would read each head again."""

    def attend(
        stock: Any,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Any:
        mask = attention_mask
        by_head = options.get("position_bias") is not None or (mask is not None and mask.shape[1] > 1)
        if query.shape[2] > 1 or query.shape[1] == key.shape[1] or by_head:
            return stock(module, query, key, value, mask, **options)
        grouped, single = query.reshape(*key.shape[:2], -1, query.shape[3]), copy(module)
        single.num_key_value_groups = 1
        mixed, _ = stock(single, grouped, key, value, mask, **options | {"is_causal": False})
        return mixed.transpose(1, 2).reshape(len(query), 1, query.shape[1], -1), None

    with attention_wrapped("sdpa", attend):
        yield


@torch.no_grad()
def advance(model: PreTrainedModel, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """Feed [batch, n] tokens. Returns the next token's logits and the grown cache."""
    name = cache_argument(model)
    for chunk in tokens.to(model.device).split(_chunk_size(model, tokens.shape[1]), dim=1):
        output = model(chunk, use_cache=True, logits_to_keep=1, **{name: cache})
        cache = output[name]
    return output.logits[:, -1], cache


def read_in_chunks(
    model: Any, tokens: Tensor, keep: Callable[[Tensor], Any] = lambda _: 0
) -> Iterator[Tensor]:
    """Yields logits. `keep` chooses which, from a chunk's places."""
    name, length = cache_argument(model), tokens.shape[1]
    size = _chunk_size(model, length)
    cache = None
    for places in torch.arange(length, device=model.device).split(size):
        inputs = {name: cache, "use_cache": size < length, "logits_to_keep": keep(places)}
        output = model(tokens.to(model.device)[:, places], **inputs)
        cache = output.get(name)
        yield output.logits


def _chunk_size(model: Any, length: int) -> int:
    """With a window of its own or eager attention, transformers builds a matrix of [tokens, tokens].

    Such a model reads through its cache, unless its RoPE depends on the length of what it is given.
    """
    if length <= CHUNK_TOKENS:
        return length
    config = model.config.get_text_config()
    is_eager = config._attn_implementation == "eager" and cache_argument(model) != "cache_params"
    is_quadratic = is_eager or (getattr(config, "sliding_window", None) or length) < length
    rope = getattr(config, "rope_parameters", None) or {}
    return CHUNK_TOKENS if is_quadratic and rope.get("rope_type") not in ("longrope", "dynamic") else length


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
    taken = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")


def layer_bytes(layer: Any) -> int:
    """Every floating-point tensor that a cache's layer holds, whatever it is called."""
    held = [
        each
        for value in vars(layer).values()
        for each in (value.values() if isinstance(value, dict) else [value])
    ]
    return sum(value.nbytes for value in held if isinstance(value, Tensor) and value.is_floating_point())


def _entries(cache: Any) -> list[Any]:
    """A windowed layer has one for each group of heads."""
    return [entry for layer in cache.layers for entry in getattr(layer, "groups", [layer])]


def cache_bytes(cache: Any) -> int:
    return sum(map(layer_bytes, _entries(cache)))


def measure_size(model: PreTrainedModel) -> CacheSize:
    """Of one sequence, from the live cache."""
    token = torch.zeros(1, 1, dtype=torch.long)
    _, cache = advance(model, token)
    first = list(map(layer_bytes, _entries(cache)))
    layers = _entries(advance(model, token, cache)[1])
    growth = [layer_bytes(layer) - held for layer, held in zip(layers, first, strict=True)]
    windows = (getattr(layer, "sliding_window", None) or getattr(layer, "window", None) for layer in layers)
    return CacheSize(list(zip(growth, windows, strict=True)), sum(first) - sum(growth))


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those that an engine would stop at."""
    stated = model.generation_config.eos_token_id
    return sorted({*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None})


@torch.no_grad()
@shared_heads_read_once()
def greedy(
    model: Any, prompts: list[list[int]], count: int, stops: list[int], description: str = "Generating"
) -> list[list[int]]:
    """Each prompt's continuation, with the token that stopped it. A row that stops leaves the batch.

    The model's own generation settings are ignored, since a repetition penalty would hide loops.
    """
    width, name = max(map(len, prompts)), cache_argument(model)
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = (torch.arange(width) >= width - torch.tensor(list(map(len, prompts)))[:, None]).to(tokens)
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    written: list[list[int]] = [[] for _ in prompts]
    going, cache, whole, switch = list(written), None, tokens, _rope_switch(model)
    for step in track(range(count), description):
        if switch and mask.sum(dim=1).max() == switch + 1:  # the cached keys have the short factors
            tokens, cache = whole, None
        # A state-space model takes a mask only with its prompt.
        inputs = {name: cache, "attention_mask": None if step and name == "cache_params" else mask}
        if takes_positions:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(tokens, use_cache=True, logits_to_keep=1, **inputs)
        tokens, cache = output.logits[:, -1:].argmax(dim=-1).to(tokens.device), output[name]
        keep_room(cache)
        for row, (token,) in zip(going, tokens.tolist(), strict=True):
            row.append(token)
        if not (left := [place for place, row in enumerate(going) if row[-1] not in stops]):
            break
        if len(left) < len(going):
            cache.reorder_cache(rows := torch.tensor(left, device=tokens.device))
            going, tokens, mask = [going[place] for place in left], tokens[rows], mask[rows]
            whole = whole[rows]
        mask, whole = F.pad(mask, (0, 1), value=1), torch.cat([whole, tokens], dim=1)
    return written


def _rope_switch(model: PreTrainedModel) -> int | None:
    """The length past which LongRoPE takes its long factors."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def draw_tokens(logits: Tensor, generator: torch.Generator) -> list[int]:
    """One uniform number a row. torch.multinomial draws one for every token of the vocabulary."""
    cumulative = logits.float().softmax(dim=-1).cumsum(dim=-1)
    if not cumulative[:, -1].isfinite().all():
        raise SurgeryError(
            "The source gives non-finite logits. Try --dtype float32, or --data to find the layer."
        )
    points = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].tolist()
