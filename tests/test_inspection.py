import json
from pathlib import Path

import pytest

import surgery
from surgery.checkpoint.source import Source
from surgery.conversion.inspection import parallel_warning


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
