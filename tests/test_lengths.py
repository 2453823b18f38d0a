import json

import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import surgery
from surgery.architecture.cache_size import CacheSize
from surgery.inference.decoding import greedy, stop_tokens
from tests import tiny

WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        ({"type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "dynamic", "factor": 4.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}, 64),
    ],
)
def test_the_usable_context_is_what_the_rope_scaling_gives(llama, rope, positions):
    tiny.edit_config(llama, remove=["rope_parameters"], rope_scaling=rope)
    assert surgery.inspect(llama).context == positions


def test_a_mistral_with_mixed_layers_is_read_as_transformers_reads_it(out):
    source = tiny.save(tiny.build("mistral"), "mixed")
    tiny.edit_config(source, **WINDOWED)
    assert_close(tiny.logits(source), tiny.logits(AutoModelForCausalLM.from_pretrained(source)))
    assert surgery.inspect(source).current.cache_bytes == (8 + 64) * 2 * tiny.HEADS * 12 * 4
    surgery.convert(source, groups=2, output=out)
    assert_close(tiny.logits(out), tiny.logits(AutoModelForCausalLM.from_pretrained(out)))


@pytest.mark.parametrize(("state", "context"), [(50, 5), (79, 7), (80, None)])
def test_a_state_never_repays_more_than_the_window_that_it_replaced(state, context):
    assert CacheSize([(10, None)], state).break_even(CacheSize([(10, 8), (10, None)], 0)) == context


def test_an_export_keeps_the_keys_that_transformers_4_reads(out):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    source = tiny.save(tiny.build("gpt_neox", rope_parameters=rope), "source")
    surgery.export(surgery.convert(source, groups=2).output, output=out)
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["torch_dtype"]) == (
        500,
        2,
        "float32",
    )


def test_every_eos_in_the_generation_config_ends_a_reply():
    model = tiny.build("gpt_neox")
    (written,) = greedy(model, [[5, 6]], 8, [])
    model.generation_config.eos_token_id = [1, written[2]]
    stops = stop_tokens(model, tiny.encoder().tokenizer)
    assert stops == sorted({0, 1, written[2]}) and 0 not in written
    assert greedy(model, [[5, 6]], 8, stops) == [written[: written.index(written[2]) + 1]]
