"""What transformers loads, we read in the same way."""

import math
from pathlib import Path

import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import surgery
from tests import tiny


def test_a_text_model_that_was_saved_under_its_wrappers_names_converts():
    source = tiny.save(tiny.build("qwen3_5_text"), Path("source"))
    surgery.convert(source, groups=1, output="plain")
    tiny.edit_tensors(
        source,
        lambda old: {name.replace("model.", "model.language_model."): each for name, each in old.items()},
    )
    surgery.convert(source, groups=1, output="renamed")
    assert_close(tiny.tensors(Path("renamed")), tiny.tensors(Path("plain")), atol=0, rtol=0)


def test_layers_with_heads_of_their_own_size_are_inspected_as_their_live_cache():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "vocab_size": 64,
        "head_dim": 8,
    }
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
    }
    kinds = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "attention_k_eq_v": True,
    }
    config = AutoConfig.for_model("gemma4_text", hidden_size_per_layer_input=0, **sizes, **heads, **kinds)
    config.save_pretrained("gemma")
    cache = AutoModelForCausalLM.from_config(config)(torch.full((1, 256), 9), use_cache=True).past_key_values
    live = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert math.isclose(surgery.inspect("gemma", context=256).current.cache_bytes, live, rel_tol=0.01)
