import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import surgery
from surgery import SurgeryError
from surgery.checkpoint.source import Source
from surgery.cli import main
from surgery.conversion.planning import checked_request
from surgery.engines.stock_forms import find_route
from surgery.exporting.targets import bigcode
from surgery.settings.convert import ConvertSettings
from tests import tiny

PLAIN = {"attention_bias": False, "mlp_bias": False, "rms_norm_eps": 1e-5}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def assert_exports(model, model_type, out, atol=1e-4):
    result = surgery.export(model, output=out)
    assert not list(out.glob("*.py"))
    stock, ours = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=False), tiny.load(model)
    assert stock.config.model_type == result.model_type == model_type
    assert_close(tiny.logits(stock), tiny.logits(ours), atol=atol, rtol=0)
    steps = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    assert stock.generate(tiny.tokens(), **steps).equal(ours.generate(tiny.tokens(), **steps))


@pytest.mark.parametrize(
    ("family", "changes", "counts"),
    [
        ("llama", PLAIN | {"num_key_value_heads": 2, "rope_parameters": LLAMA3}, (2, 2, 4)),
        ("llama", PLAIN | {"tie_word_embeddings": False}, (4, 4, 2)),
        ("mistral", {"sliding_window": None}, (1, 4, 2)),
        ("qwen2", {"use_sliding_window": False}, (4, 2, 8)),
        ("qwen3", {}, (2, 2, 2)),
        ("qwen3", {"rms_norm_eps": 1e-2}, (2, 2, 4)),
    ],
)
def test_a_hybrid_becomes_qwen(family, changes, counts, out):
    model = tiny.hybrid(family, {0: tiny.heads(counts)}, "hybrid", **changes)
    assert_exports(model, "qwen3_5_text", out, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "changes", "rope_dim"),
    [("llama", PLAIN | {"rope_parameters": LLAMA3}, 4), ("mistral", {"sliding_window": None}, 12)],
)
def test_a_latent_becomes_deepseek(family, changes, rope_dim, text, out):
    source, shape = (
        tiny.save(tiny.build(family, **changes), "source"),
        {"latent_dim": 12, "rope_dim": rope_dim},
    )
    result = surgery.convert(source, **shape, latent_norm=True, data=text, tokens=256, tune=False)
    assert result.export.model_type == "deepseek_v3"
    assert_exports(result.output, "deepseek_v3", out)


@pytest.mark.parametrize(
    ("family", "changes", "groups", "model_type"),
    [
        ("gpt_neox", {}, 2, "phi"),
        ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True}, 1, "phi"),
        ("gpt2", {}, 1, "gpt_bigcode"),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}, 1, "gpt_bigcode"),
        ("opt", {}, 1, "gpt_bigcode"),
        ("opt", {"enable_bias": False}, 1, "gpt_bigcode"),
    ],
)
def test_grouped_heads_become_stock(family, changes, groups, model_type, out):
    source = tiny.save(tiny.build(family, **changes), "source")
    assert_exports(surgery.convert(source, groups=groups).output, model_type, out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_zero_and_negative_gains_survive_16_bits(dtype, out, capsys):
    folder = tiny.hybrid("llama", {0: {}}, "hybrid", **PLAIN)
    model = tiny.load(folder)
    for block in model.model.layers:
        block.post_attention_layernorm.weight[:3] = torch.tensor([2**-10, 0, -0.7])
        block.mlp.up_proj.weight[:, 0] *= 2**10
    tiny.save_file({n: t.to(dtype) for n, t in model.state_dict().items()}, folder / "model.safetensors")
    main(["export", str(folder), "-o", str(out), "--json"], standalone_mode=False)
    gaps = json.loads(capsys.readouterr().out)["gaps"]
    assert [gap["dtype"] for gap in gaps] == ["float32", str(dtype).removeprefix("torch.")]
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {dtype}
    assert 0 < gaps[0]["kl"] < 1e-3


@pytest.mark.parametrize("fault", [lambda t: 2 * t, lambda t: 1e30 * t], ids=["wrong", "overflowing"])
def test_a_model_that_differs_is_never_written(gpt2, out, monkeypatch, fault):
    surgery.convert(gpt2, groups=1, output="mqa")
    block = bigcode.BigCode.block
    monkeypatch.setattr(bigcode.BigCode, "block", lambda *a: {n: fault(t) for n, t in block(*a).items()})
    with pytest.raises(SurgeryError, match="Nothing was written"):
        surgery.export("mqa", output=out)
    assert not list(Path().glob("*out*"))


def test_refusals_come_before_any_work(gpt2, llama, capsys, monkeypatch):
    fit = ["--method", "fit", "--tokens", "512", "--no-tune"]
    main(["convert", str(gpt2), "--groups", "2", *fit, "-o", "gqa"], standalone_mode=False)
    assert "Use --groups 1" in capsys.readouterr().out
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    for model, options, message in [
        ("gqa", {}, "Use --groups 1"),
        (llama, {}, "stock Llama already"),
        (llama, {"quant": "Q8_0"}, "Give --gguf too"),
        (llama, {"gguf": True}, "git clone"),
    ]:
        Path(model, "model.safetensors").unlink(missing_ok=True)
        with pytest.raises(SurgeryError, match=message):
            surgery.export(model, **options)


def settle(family, changes, asked):
    tiny.build(family, **changes).config.save_pretrained("config")
    return checked_request(Source.locate("config").architecture, ConvertSettings.build(asked)).converted


@pytest.mark.parametrize(
    ("family", "changes", "asked", "obstacle"),
    [
        ("gemma", {}, {"linear_layers": "0"}, "only these families"),
        ("llama", {}, {"linear_layers": "0"}, "biases"),
        ("mistral", {}, {"linear_layers": "0"}, "sliding window"),
        ("qwen3", {}, {"linear_layers": "0", "mixer": "plain"}, "--mixer gated-delta"),
        ("qwen3", {}, {"linear_layers": "100%"}, "Swap fewer"),
        ("qwen3", {"num_hidden_layers": 3}, {"linear_layers": "0,1", "value_ratio": "1,2"}, "one shape"),
        ("qwen3", {}, {"linear_layers": "0", "query_heads": 16}, "--query-heads 8"),
        ("llama", PLAIN, {"latent_dim": 8}, "--latent-norm"),
        ("llama", PLAIN, {"latent_dim": 8, "rope_dim": 10, "latent_norm": True}, "8 or less"),
        ("gpt_neox", {"use_parallel_residual": False}, {"groups": 2}, "in turn"),
        ("t5", {}, {"groups": 1}, "No stock T5"),
    ],
)
def test_where_there_is_no_route_it_says_what_would_export(family, changes, asked, obstacle):
    assert obstacle in find_route(settle(family, changes, asked)).obstacle


WIDE = PLAIN | {"hidden_size": 512, "head_dim": 128, "num_hidden_layers": 1}
DEEP = {"num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("engine", "family", "changes", "asked", "refusal"),
    [
        ("vllm", "llama", {}, {"groups": 2}, None),
        ("llama.cpp", "gpt2", {}, {"groups": 2}, "--groups 1"),
        ("vllm", "llama", WIDE, {"latent_dim": 512, "latent_norm": True}, None),
        ("vllm", "llama", WIDE, {"latent_dim": 300, "latent_norm": True}, "--latent-dim 512"),
        ("vllm", "llama", PLAIN, {"latent_dim": 8, "latent_norm": True}, "heads of size 64 to 128"),
        ("vllm", "qwen3", DEEP, {"linear_layers": "50%"}, None),
        ("llama.cpp", "qwen3", DEEP, {"linear_layers": "50%"}, "--linear-layers 0,2,4"),
        ("llama.cpp", "qwen3", DEEP, {"linear_layers": "0-3"}, "--linear-layers 0,1,3,4"),
        ("llama.cpp", "qwen3", DEEP, {"linear_layers": "0,1,3,4"}, None),
        ("llama.cpp", "qwen3", {}, {"linear_layers": "0", "value_dim": 6}, "to be equal"),
        (
            "llama.cpp",
            "llama",
            PLAIN,
            {
                "latent_dim": 8,
            },
            None,
        ),
        ("llama.cpp", "qwen2", {"use_sliding_window": False}, {"linear_layers": "0"}, "no Q, K or V biases"),
        ("llama.cpp", "phi", {}, {"groups": 2}, "ignores the K/V head count"),
        ("llama.cpp", "opt", {"ffn_dim": 128}, {"groups": 1}, "GELU"),
        ("llama.cpp", "gpt2", {"n_inner": None}, {"groups": 1}, None),
    ],
)
def test_an_engine_permits_only_what_it_loads(engine, family, changes, asked, refusal):
    if refusal is None:
        assert find_route(settle(family, changes, asked | {"engine": engine})).model_type
    else:
        with pytest.raises(SurgeryError, match=refusal):
            settle(family, changes, asked | {"engine": engine})


def test_special_tokens_that_a_class_implied_are_stated_and_the_export_is_refused_by_name(gpt2, out):
    (gpt2 / "tokenizer_config.json").write_text('{"model_max_length": 64}')  # as GPT-2's own is
    surgery.export(surgery.convert(gpt2, groups=1).output, output=out)
    assert AutoTokenizer.from_pretrained(out).eos_token == tiny.END
    with pytest.raises(SurgeryError, match="model that it was exported from"):
        surgery.uptrain(out)


def test_an_export_that_16_bits_damage_is_served_in_float32(out, monkeypatch):
    surgery.convert(tiny.save(tiny.build("gpt_neox").bfloat16(), "source"), groups=2, output="pooled")
    assert "--dtype" not in surgery.export("pooled", output="sound").serve["vllm"][0]
    monkeypatch.setattr("surgery.exporting.stage.KL_CEILING", 1e-9)
    assert "--dtype float32" in surgery.export("pooled", output=out).serve["vllm"][0]
    assert 'MODEL, dtype="float32"' in (out / "README.md").read_text()


def test_an_embedding_in_float32_leaves_the_rest_of_an_export_in_16_bits(out):
    source = tiny.save(tiny.build("gpt_neox").bfloat16(), "source")
    tiny.edit_tensors(
        source, lambda found: {n: t.float() if "embed_in" in n else t for n, t in found.items()}
    )
    surgery.export(surgery.convert(source, groups=2).output, output=out)
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {torch.bfloat16}
