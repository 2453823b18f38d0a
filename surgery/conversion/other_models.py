"""`inspect` for a model that does not convert: its cache, from the keys that transformers' configs share."""

import itertools
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from surgery.architecture.cache_size import DEFAULT_CONTEXT, CacheSize
from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.architecture.supported import (
    QUANTISATION_KEYS,
    QUANTISED,
    obstacle_to_converting,
    row_of,
    unquantised,
)
from surgery.checkpoint.files import Checkpoint
from surgery.conversion.inspection import inspect_architecture, little_to_gain, rounded_sizes
from surgery.results.inspection import GroupOption, Inspection
from surgery.settings.measuring import InspectSettings

FULL_TYPES = "full_attention", "attention", "hybrid"  # and any whose name has "sparse"
WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def inspect_files(files: Checkpoint, settings: InspectSettings) -> Inspection:
    if not (reason := obstacle_to_converting(files.name, files.config)):
        return inspect_architecture(Architecture.read(files.name, files.config), settings)
    if not row_of(files.config):
        return _inspect_other(files, settings, f"{files.name} is of a family that does not convert.")
    if not reason.endswith(QUANTISED):
        return _inspect_other(files, settings, reason)
    found = inspect_architecture(
        Architecture.read(files.name, unquantised(files.config)), settings, _weight_bits(files.config)
    )
    advice = [each.replace("takes it with", "takes the unquantised model with") for each in found.advice]
    return replace(found, advice=[reason, *advice], convertible=False)


def _weight_bits(config: dict[str, Any]) -> int:
    """GPTQ and AWQ state them at the top, and compressed-tensors for each group. FP8 states none."""
    stated: dict[str, Any] = next(
        (config[key] for key in QUANTISATION_KEYS if isinstance(config.get(key), dict)), {}
    )
    groups = [each.get("weights") or {} for each in (stated.get("config_groups") or {}).values()]
    in_four = stated.get("load_in_4bit") or "fp4" in str(stated.get("quant_method"))
    bits = stated.get("bits") or max((each.get("num_bits", 0) for each in groups), default=0)
    return int(bits or (4 if in_four else 8))


def _size(config: Any, key: str) -> int:
    """0 if it is not stated, or differs between layers."""
    with suppress(AttributeError, ValueError, RuntimeError):  # some configs raise for such a key
        return value if type(value := getattr(config, key)) is int else 0
    return 0


def _heads(config: Any) -> tuple[int, int, int]:
    """Of one layer: its K/V heads, their size, and the numbers that it caches for a token."""
    size = partial(_size, config)
    kv_heads = size("num_key_value_heads") or size("num_kv_heads") or size("num_attention_heads")
    if getattr(config, "new_decoder_architecture", False):
        kv_heads = size("num_kv_heads")
    elif getattr(config, "multi_query", False):
        kv_heads = 1
    head_dim, rank = (
        size("head_dim") or size("hidden_size") // max(1, size("num_attention_heads")),
        size("kv_lora_rank"),
    )
    return kv_heads, head_dim, rank + size("qk_rope_head_dim") if rank else 2 * kv_heads * head_dim


def _inspect_other(files: Checkpoint, settings: InspectSettings, reason: str) -> Inspection:
    from surgery.evaluation.subject import Subject  # imports transformers

    subject = Subject(files)
    config, causal = subject.text_config, subject.is_causal

    size = partial(_size, config)
    heads, hidden, count = size("num_attention_heads"), size("hidden_size"), size("num_hidden_layers")
    varies = getattr(config, "is_heterogeneous", False)
    by_layer = [config.per_layer_config[layer] if varies else config for layer in range(count)]
    kv_heads, head_dim, _ = _heads(by_layer[0] if varies else config)
    stated = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    types = list(stated or ["sliding_attention" if size("sliding_window") else "full_attention"] * count)
    types = types[: len(types) - size("num_kv_shared_layers")]
    cached = [
        (_heads(own)[2], size(WINDOW_KEYS.get(each, "")) or None)
        for each, own in zip(types, by_layer if varies else itertools.repeat(config), strict=False)
        if causal and (each in (*FULL_TYPES, *WINDOW_KEYS) or "sparse" in str(each))
    ]

    dtype = settings.dtype or str(files.config.get("dtype") or files.config.get("torch_dtype"))
    dtype = dtype if dtype in DTYPE_BYTES else "float32"
    context = (
        subject.fit_length(settings.context, DEFAULT_CONTEXT, "--context") if causal else DEFAULT_CONTEXT
    )
    cache = CacheSize([(numbers * DTYPE_BYTES[dtype], window) for numbers, window in cached], 0)
    held = cache.at(context) * settings.batch_size
    label = "MLA" if size("kv_lora_rank") else "MHA" if kv_heads == heads else "GQA"
    if not causal:
        advice = [f"{files.name} is not a causal language model, so surgery has nothing to offer it."]
    elif not held:
        advice = [f"The config of {files.name} shows no cache that grows, so it has nothing to gain."]
    else:
        gain = little_to_gain(cache.at(context) / DTYPE_BYTES[dtype] / context, max(1, count), max(1, hidden))
        method = "These figures are from its config's usual keys. `surgery eval` measures its real cache."
        advice = [reason, *gain, method]
    return Inspection(
        model=files.name,
        family=str(files.config.get("model_type")),
        attention=label if held else "none",
        layers=count,
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        sliding_window=next((window for _, window in cached if window), None),
        stock_output=False,
        dtype=dtype,
        context=context,
        batch_size=settings.batch_size,
        tensor_parallel=1,
        current=GroupOption(kv_heads, label, cache.bytes_per_token, held, 0, True, held),
        rivals=rounded_sizes(held, dtype),
        advice=advice,
        convertible=False,
    )
