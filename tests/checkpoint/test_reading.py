import json

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery import SurgeryError
from surgery.checkpoint.loading import model_config
from surgery.checkpoint.source import INDEX, Source
from tests import tiny


@pytest.fixture
def sharded(llama):
    (llama / "model.safetensors").unlink()
    tiny.build("llama").save_pretrained(llama, max_shard_size="20KB")
    return llama


def refused(folder, message):
    with pytest.raises(SurgeryError, match=message):
        surgery.convert(folder, groups=2, output="out")
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


def test_shards_in_and_out_give_the_same_model(sharded, tmp_path, monkeypatch):
    surgery.convert(tiny.save(tiny.build("llama"), tmp_path / "whole"), groups=2, output="expected")
    (sharded / "consolidated.safetensors").write_text("not a tensor")
    monkeypatch.setattr("surgery.checkpoint.writer.SHARD_BYTES", 10_000)
    surgery.convert(sharded, groups=2, output="out")
    index = json.loads((tmp_path / "out" / INDEX).read_text())
    expected = tiny.tensors(tmp_path / "expected")
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert_close(tiny.logits(tmp_path / "out"), tiny.logits(tmp_path / "expected"))


def test_unprefixed_keys_and_stale_buffers_as_in_the_real_gpt2(gpt2, tmp_path):
    surgery.convert(gpt2, groups=2, output="expected")
    stale = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    tiny.edit_tensors(gpt2, lambda old: {k.removeprefix("transformer."): v for k, v in old.items()} | stale)
    surgery.convert(gpt2, groups=2, output="out")
    assert_close(tiny.tensors(tmp_path / "out"), tiny.tensors(tmp_path / "expected"))


def test_tied_embeddings_stay_tied(llama, out):
    surgery.convert(llama, groups=2, output=out)
    model = tiny.load(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_missing_config_keys_are_read_as_transformers_reads_them(source):
    optional = ["num_key_value_heads", "head_dim", "max_position_embeddings", "sliding_window", "layer_types"]
    tiny.edit_config(source, remove=optional, num_attention_heads=32, hidden_size=64)
    ours = Source.locate(source).architecture
    theirs = model_config(ours)
    assert (ours.kv_heads, ours.positions) == (theirs.num_key_value_heads, theirs.max_position_embeddings)
    assert ours.sliding_windows[-1] == getattr(theirs, "sliding_window", None)


def test_null_head_counts_mean_mha(llama):
    tiny.edit_config(llama, num_key_value_heads=None, head_dim=None)
    assert surgery.convert(llama, groups=2).before.kv_heads == tiny.HEADS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', which is not supported. Use one of: llama"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "code of its own"),
        ({"num_attention_heads": "4"}, "positive integer"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"head_dim": 16}, "config.json implies"),
        ({"attention_bias": False}, "does not call for"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_converted_is_refused(llama, changes, message):
    tiny.edit_config(llama, **changes)
    refused(llama, message)


@pytest.mark.parametrize("name", ["self_attn.k_proj.weight", "mlp.up_proj.weight"])
def test_a_missing_tensor_is_named(llama, name):
    tiny.edit_tensors(llama, lambda old: {k: v for k, v in old.items() if k != f"model.layers.1.{name}"})
    refused(llama, f"lacks the tensor model.layers.1.{name}")


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    refused(sharded, f"{shard.name}, which is missing")


def test_a_truncated_shard_is_named(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    refused(sharded, f"{shard.name} is truncated")


def test_an_index_cannot_reach_outside_its_folder(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    refused(sharded, "not in its own folder")


def test_an_adapter_is_told_to_merge(llama):
    (llama / "config.json").rename(llama / "adapter_config.json")
    refused(llama, "Merge it first")


def test_a_broken_config_is_named(llama):
    (llama / "config.json").write_text("{")
    refused(llama, "config.json is not valid JSON")


@pytest.mark.parametrize("name", ["./nowhere/at/all", "someone/no-such-model"])
def test_a_missing_model_is_named(name):
    with pytest.raises(SurgeryError, match=f"There is no folder {name}"):
        surgery.inspect(name)
