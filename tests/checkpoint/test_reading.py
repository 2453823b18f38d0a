import json
from itertools import cycle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import DynamicCache

import surgery
from surgery import SurgeryError
from surgery.checkpoint.configs import model_class, model_config
from surgery.checkpoint.files import INDEX
from surgery.checkpoint.shards import open_shard
from surgery.checkpoint.source import Source
from surgery.modeling.families import FAMILIES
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


def test_a_shard_gives_back_tensors_of_any_dtype_and_shape(tmp_path):
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64
    saved = {
        f"{t} {size}": (9 * torch.randn(size)).to(t) for t in dtypes for size in [(), (0, 2), (3,), (5, 7)]
    }
    save_file(saved, tmp_path / "mixed.safetensors", {"note": "é"})
    shard = open_shard(tmp_path / "mixed.safetensors")
    assert_close({key: shard.read(key) for key in shard.shapes}, saved, rtol=0, atol=0)


def test_pooling_gives_the_caller_its_threads_back(llama):
    torch.set_num_threads(2)
    try:
        surgery.convert(llama, groups=2, output="out")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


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


@pytest.mark.varied_families
def test_missing_config_keys_are_read_as_transformers_reads_them(family, source):
    optional = ["num_key_value_heads", "head_dim", "max_position_embeddings", "sliding_window", "layer_types"]
    row = FAMILIES[family]
    optional += [key for key in (*row.defaults, *row.fixed, "tie_word_embeddings", row.bias_switch) if key]
    optional += [row.aliases.get(key, key) for key in optional] + ["qk_layernorm", "use_qk_norm"]
    sizes = {row.aliases.get(k, k): v for k, v in {"num_attention_heads": 32, "hidden_size": 256}.items()}
    needed = {"head_dim"} if family == "ministral" else set()  # transformers cannot build one without it
    tiny.edit_config(source, remove=set(optional) - needed, **sizes)
    ours = Source.locate(source).architecture
    theirs = model_config(ours)
    assert ours.positions == theirs.max_position_embeddings
    assert bool(ours.setting("tie_word_embeddings")) == theirs.tie_word_embeddings
    assert ours.sliding_windows == [
        getattr(layer, "sliding_window", None) for layer in DynamicCache(config=theirs).layers
    ]
    with torch.device("meta"):
        built, prefix = model_class(ours)(theirs).state_dict(), ours.attention_prefix(0)
    assert {name: spec.size for name, spec in ours.attention_tensors(0).items()} == {
        name: t.shape for name, t in built.items() if name.startswith(prefix)
    }
    derived = {"head_dim", "sliding_window", "layer_types", "embedding_size", "no_rope_layers"}
    assert all(ours.rotates(n) == stated for n, stated in enumerate(getattr(theirs, "no_rope_layers", [])))
    for key in row.defaults.keys() - derived - {"full_attention_interval", "partial_rotary_factor"}:
        assert row.defaults[key] == getattr(theirs, key), key


def test_null_head_counts_mean_mha(llama):
    tiny.edit_config(llama, num_key_value_heads=None, head_dim=None)
    assert surgery.convert(llama, groups=2).before.kv_heads == tiny.HEADS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', which is not supported for conversion. `surgery inspect`"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "code of its own"),
        ({"num_attention_heads": "4"}, "positive integer"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"model_type": "bloom"}, "'bloom', which is not supported"),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, "around 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "has no cache"),
        ({"transformers_weights": "../other.safetensors"}, "its own weights file"),
        ({"num_hidden_layers": 10**9}, "up to 4,096"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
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


@pytest.mark.parametrize("layout", ["whole", "shards", "before torch 1.6"])
def test_pickled_weights_give_the_same_output(llama, tmp_path, text, layout):
    surgery.convert(llama, groups=2, output="expected")
    expected = tiny.logits(llama)
    if layout == "shards":
        tiny.reshard(llama, cycle(range(3)), pickled=True)
    else:  # a state dict, whose tied head shares the embedding's storage
        state = tiny.build("llama").state_dict()
        torch.save(state, llama / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "whole")
        (llama / "model.safetensors").unlink()
    surgery.convert(llama, groups=2, output="out")
    assert_close(tiny.logits(llama), expected)
    assert_close(tiny.logits(tmp_path / "out"), tiny.logits(tmp_path / "expected"))
    model = tiny.load(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_truncated_pickle_is_named(llama):
    tiny.reshard(llama, cycle(range(2)), pickled=True)
    shard = llama / "1-pytorch_model.bin"
    shard.write_bytes(shard.read_bytes()[:-1000])
    refused(llama, f"{shard.name} is (truncated|damaged)")


@pytest.mark.varied_families
def test_keys_without_their_prefix_give_the_same_output(family, source, tmp_path):
    surgery.convert(source, groups=2, output="expected")
    prefix = tiny.build(family).base_model_prefix + "."
    tiny.edit_tensors(source, lambda old: {name.removeprefix(prefix): t for name, t in old.items()})
    surgery.convert(source, groups=2, output="out")
    assert_close(tiny.tensors(tmp_path / "out"), tiny.tensors(tmp_path / "expected"))


def test_a_stored_head_that_differs_wins_over_a_config_that_ties_it(llama, text):
    tiny.edit_tensors(llama, lambda old: old | {"lm_head.weight": 3 * old["model.embed_tokens.weight"]})
    fit = surgery.convert(llama, groups=2, method="fit", data=text, tokens=1024, dtype="float32").calibration
    scored = surgery.eval(llama, data=text, speed=False, recall=False, dtype="float32").model
    assert fit.source_perplexity == pytest.approx(scored.perplexity, rel=0.5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e4m3fn])
def test_quantised_tensors_are_refused_even_if_the_config_is_silent(llama, dtype):
    tiny.edit_tensors(llama, lambda old: {k: v.to(dtype) if "up_proj" in k else v for k, v in old.items()})
    refused(llama, "quantise the result")


def test_gguf_is_refused_as_a_file_or_a_folder(llama):
    (llama / "model.safetensors").rename(llama / "model.gguf")
    refused(llama, "GGUF")
    with pytest.raises(SurgeryError, match="GGUF"):
        surgery.inspect(llama / "model.gguf")


def test_an_adapter_beside_full_weights_is_left_out_everywhere(llama, out):
    expected = tiny.logits(llama)
    adapted = get_peft_model(
        tiny.build("llama"), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(llama)
    assert_close(tiny.logits(llama), expected)
    assert "adapter" in surgery.convert(llama, groups=2, output=out).warnings[0]
    assert not list(out.glob("adapter*"))
    (llama / "model.safetensors").unlink()
    with pytest.raises(SurgeryError, match="Merge it first"):
        surgery.convert(llama, groups=1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("opt", {"do_layer_norm_before": False}),
        ("opt", {"word_embed_proj_dim": 16}),
        ("gemma2", {"use_bidirectional_attention": True}),
    ],
)
def test_a_variant_that_its_row_does_not_describe_is_refused(source, changes):
    tiny.edit_config(source, **changes)
    refused(source, "a variant of")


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
