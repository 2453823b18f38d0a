import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import surgery
from surgery.checkpoint.source import Source
from surgery.conversion.planning import checked_request
from surgery.conversion.warnings import parallel_warning
from surgery.inference.decoding import measure_size
from surgery.settings.convert import ConvertSettings
from tests import tiny


def config_only(**changes):
    """Shaped like Llama-2-7B, with no weights beside it."""
    config = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
    Path("model").mkdir()
    config |= {"max_position_embeddings": 8192, "torch_dtype": "float16"} | changes
    Path("model/config.json").write_text(json.dumps(config))
    return "model"


def test_cache_and_parameters_for_each_group_count():
    result = surgery.inspect(config_only(), context=4096, batch_size=4)
    assert (result.attention, result.valid_groups) == ("MHA", [1, 2, 4, 8, 16])
    assert (result.current.cache_bytes_per_token, result.current.cache_bytes) == (512 * 1024, 8 * 2**30)
    eight = result.options[1]
    assert (eight.groups, eight.cache_bytes, eight.parameters_saved) == (8, 2 * 2**30, 805_306_368)


def test_a_sliding_window_caps_the_cache():
    current = surgery.inspect(config_only(model_type="mistral", sliding_window=1024)).current
    assert current.cache_bytes == 1024 * current.cache_bytes_per_token


def test_tensor_parallelism_replicates_below_one_head_a_gpu():
    model = config_only(hidden_size=1536, num_attention_heads=24)
    options = {option.groups: option for option in surgery.inspect(model, tensor_parallel=4).options}
    assert [groups for groups, option in options.items() if option.loads] == [12, 8, 4, 2, 1]
    assert options[8].cache_bytes_per_gpu == options[8].cache_bytes // 4
    assert options[4].cache_bytes_per_gpu == options[2].cache_bytes_per_gpu == options[1].cache_bytes
    architecture = Source.locate(model).architecture
    assert parallel_warning(architecture, 8) is None
    assert parallel_warning(architecture, 6).endswith("4-way or 8-way tensor parallelism; --groups 8 does.")


@pytest.mark.parametrize(
    ("kv_heads", "groups", "message"),
    [
        (8, 3, "cannot form 3 equal groups. Choose --groups from 1, 2, 4."),
        (8, 0, "Choose --groups from 1, 2, 4."),
        (8, 8, "already has 8 K/V heads. Choose --groups from 1, 2, 4."),
        (8, None, "--groups 1, 2, 4."),
        (1, 1, "already has 1 K/V head"),
    ],
)
def test_bad_groups_are_refused_from_the_config_alone(kv_heads, groups, message):
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.convert(config_only(num_key_value_heads=kv_heads), groups=groups)


def saved_config(model_type, **changes):
    AutoConfig.for_model(model_type, **changes).save_pretrained(model_type)
    return model_type


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("deepseek_v3", {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "num_key_value_heads": 4}),
        ("cohere2", {"num_key_value_heads": 2, "sliding_window": 8, "sliding_window_pattern": 2}),
        ("falcon", {}),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_another_familys_cache_is_what_transformers_holds(model_type, sizes):
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    folder = saved_config(
        model_type, hidden_size=32, num_attention_heads=4, num_hidden_layers=2, **tokens, **sizes
    )
    live = replace(
        measure_size(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()),
        state_bytes=0,
    )
    result = surgery.inspect(folder, context=32)
    assert (result.current.cache_bytes, result.convertible) == (live.at(32), False)


def test_advice_says_what_there_is_to_gain():
    def advice(model_type, **changes):
        return " ".join(surgery.inspect(saved_config(model_type, **changes)).advice)

    assert "little to gain" in advice("deepseek_v3") and "little to gain" not in advice("llama")
    assert "nothing to gain" in advice("mamba")
    assert "not a causal language model" in advice("vit")
    assert "--latent-dim" in advice("llama") and "--latent-dim" not in advice("qwen3")
    assert "is quantised" in advice("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    assert "is quantised" not in advice("deepseek_v3", quantization_config={"quant_method": "fp8"})


@pytest.mark.exhaustive
def test_every_config_that_transformers_knows_is_inspected_and_its_advice_is_accepted():
    inspected, faults = 0, {}
    for model_type in CONFIG_MAPPING:
        try:
            folder = saved_config(model_type)
            AutoConfig.from_pretrained(folder)
        except Exception:  # it has no defaults of its own
            continue
        try:
            result = surgery.inspect(folder)
        except Exception as error:
            faults[model_type] = repr(error)[:150]
            continue
        assert result.advice, model_type
        assert result.convertible == (result.family in tiny.ROWS), model_type
        for example in re.findall(r"--[\w-]+ [\w%]+(?: --method \w+)?", result.advice[-1]):
            asked = {flag[2:].replace("-", "_"): value for flag, value in re.findall(r"(\S+) (\S+)", example)}
            asked = {key: int(value) if value.isdigit() else value for key, value in asked.items()}
            checked_request(Source.locate(folder).architecture, ConvertSettings.build(asked))
        inspected += 1
    assert not faults, "\n".join(map(str, faults.items()))
    assert inspected > 400
