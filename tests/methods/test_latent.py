import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery import SurgeryError
from surgery.calibration import state
from surgery.cli import main
from surgery.inference.decoding import advance
from surgery.methods import latent
from surgery.modeling.families import FAMILIES
from surgery.modeling.latent_attention import LatentAttention
from tests import anatomy, tiny
from tests.modeling.test_bundled import LargestResult

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
HIDDEN = tiny.HEADS * tiny.HEAD_DIM
FAMILY_NAMES = [name for name in tiny.DECODERS if tiny.FOR_LATENT.get(name, {}) is not None]


def build(family, **changes):
    return tiny.build(family, **tiny.FOR_LATENT.get(family, {}) | changes)


@pytest.fixture
def job(text, out):
    return {"data": text, "tokens": 1024, "dtype": "float32", "tune": False, "output": out}


def kl(model, source):
    Path("other.txt").write_text(tiny.prose(seed=1), encoding="utf-8")
    return surgery.eval(
        model, baseline=source, data="other.txt", speed=False, recall=False, dtype="float32"
    ).kl


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_with_room_for_everything_it_keeps_the_logits(family, job, out):
    model = anatomy.disguise_heads(anatomy.repeat_heads(build(family), 2))
    rope_dim = 4 * len(model.base_model.rotary_emb.inv_freq) if FAMILIES[family].rotary else None
    surgery.convert(tiny.save(model, "source"), latent_dim=HIDDEN, rope_dim=rope_dim, **job)
    assert_close(tiny.logits(out), tiny.logits(model), atol=2e-3, rtol=0)


def test_it_caches_the_latent_and_the_rotary_key(llama):
    after = surgery.convert(llama, latent_dim=12, rope_dim=4, dry_run=True).after
    assert (after.cache_bytes_per_token, after.state_bytes) == (tiny.LAYERS * (12 + 4) * 4, 0)


def test_decoding_never_rebuilds_past_keys(llama, job, out):
    surgery.convert(llama, latent_dim=12, rope_dim=4, **job)
    model = tiny.load(out)
    _, cache = advance(model, tiny.tokens(1, 50))
    with LargestResult() as largest:
        advance(model, tiny.tokens(1, 1), cache)
    assert largest.elements == cache.layers[0].keys.numel() == 51 * 12


@pytest.mark.parametrize(
    ("family", "heads", "rope_dim"), [("gpt2", 4, 0), ("gpt_neox", 4, 4), ("qwen2", 2, 8)]
)
def test_it_beats_grouping_at_the_same_cache(family, heads, rope_dim, job, out):
    source = tiny.save(build(family, **{"num_key_value_heads": heads} if heads < 4 else {}), "source")
    grouped = surgery.convert(source, groups=heads // 2, method="fit", **job | {"output": "grouped"})
    latent = surgery.convert(source, latent_dim=heads * tiny.HEAD_DIM - rope_dim, rope_dim=rope_dim, **job)
    assert latent.after.cache_bytes_per_token == grouped.after.cache_bytes_per_token
    assert kl(out, source) < kl("grouped", source)


def test_a_norm_costs_little_and_keeps_frequencies_that_deepseek_can_hold(llama, job, out):
    shape = {"latent_dim": 20, "rope_dim": 4}
    surgery.convert(llama, **shape, **job | {"output": "plain"})
    surgery.convert(llama, **shape, latent_norm=True, **job)
    assert tiny.tensors(out)["model.layers.0.self_attn.rope_frequencies"].tolist() == [0, 2]
    assert kl(out, llama) < 1.5 * kl("plain", llama)


@pytest.mark.parametrize("train", ["attention", "lora"])
def test_uptraining_improves_it_and_leaves_its_frequencies(llama, job, text, out, train):
    surgery.convert(llama, latent_dim=16, rope_dim=4, latent_norm=True, **job | {"tokens": 256})
    result = surgery.uptrain(out, data=text, tokens=2048, train=train, dtype="bfloat16")
    assert result.training.after.kl < result.training.before.kl
    before, after = (tiny.tensors(Path(folder)) for folder in (out, result.output))
    kept = {name.rpartition(".")[2] for name in before if "attn" in name and before[name].equal(after[name])}
    assert kept == {"rope_frequencies", "latent_gain", *["bias"] * (train == "lora")}


@pytest.mark.parametrize("normed", [False, True])
def test_one_repeated_token_and_dead_heads_give_finite_weights(job, text, out, normed):
    text.write_text("a" * 2000)
    model = tiny.build("mistral").bfloat16()
    for weight in (
        model.model.layers[0].self_attn.o_proj.weight,
        model.model.layers[1].self_attn.k_proj.weight,
    ):
        weight.data.zero_()
    surgery.convert(tiny.save(model, "dead"), latent_dim=8, latent_norm=normed, **job | {"dtype": "bfloat16"})
    assert tiny.logits(out).isfinite().all()


@pytest.mark.usefixtures("on_cpu")
def test_a_killed_run_on_its_own_text_resumes(llama, job, out, monkeypatch):
    job |= {"data": None, "latent_dim": 12}
    surgery.convert(llama, **job | {"output": "unbroken"})
    save = state.FitState.add_layer

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(state.FitState, "add_layer", save_and_die)
        surgery.convert(llama, **job)
    with pytest.raises(SurgeryError, match="latent_dim"):
        surgery.convert(llama, **job | {"latent_dim": 8}, resume=True)
    monkeypatch.setattr("surgery.text.fitting.generate_sequences", None)  # its text was saved with it
    assert surgery.convert(llama, **job, resume=True).calibration.resumed_from_layer == 1
    assert_close(tiny.tensors(out), tiny.tensors(Path("unbroken")), atol=0, rtol=0)


def test_the_recipe_runs_and_inspect_shows_the_whole_latent_on_every_gpu(llama, text, capsys):
    flags = [
        "--latent-dim",
        "12",
        "--data",
        str(text),
        "--tokens",
        "256",
        "--seq-len",
        "64",
        "--windows",
        "1",
    ]
    Path("short.txt").write_text(tiny.prose(lines=20))
    main(["run", "mla", str(llama), *flags, "--data", "short.txt"], standalone_mode=False)
    main(["inspect", "llama-mla12-uptrained", "--tensor-parallel", "2"], standalone_mode=False)
    assert capsys.readouterr().out.count("every GPU holds the whole") == 2
    seen = surgery.inspect("llama-mla12-uptrained", tensor_parallel=2)
    assert (seen.attention, seen.current.cache_bytes_per_gpu) == ("MLA", seen.current.cache_bytes)
    assert json.loads(Path("llama-mla12-uptrained/config.json").read_text())["surgery"]["format_version"] == 3
    with pytest.raises(SurgeryError, match="already has latent attention"):
        surgery.convert("llama-mla12-uptrained", groups=1)


@pytest.mark.parametrize(
    ("family", "asked", "message"),
    [
        ("llama", {"latent_dim": 32, "rope_dim": 32}, "save nothing"),
        ("llama", {"latent_dim": 40}, "already loses nothing"),
        ("llama", {"latent_dim": 8, "rope_dim": 3}, "in pairs"),
        ("llama", {"latent_dim": 8, "groups": 2}, "does not go with --groups"),
        ("llama", {"latent_dim": 8, "method": "mean"}, "does not go with --method"),
        ("llama", {"groups": 2, "rope_dim": 4}, "Give --latent-dim too"),
        ("gpt2", {"latent_dim": 8, "rope_dim": 4}, "no rotary positions"),
        ("qwen3", {"latent_dim": 8}, "normalises its keys"),
        ("olmo2", {"latent_dim": 8}, "normalises its keys"),
        ("olmo", {"latent_dim": 8}, "clip_qkv"),
        ("gemma2", {"latent_dim": 8}, "caps its attention logits"),
        ("t5", {"latent_dim": 8}, "can only be pooled"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config(source, asked, message):
    (source / "model.safetensors").unlink()
    with pytest.raises(SurgeryError, match=message):
        surgery.convert(source, **asked)


@pytest.mark.parametrize(("latent_dim", "rope_dim"), [(24, 8), (23, 4), (12, 4), (2, 2)])
def test_the_default_rotary_key_shrinks_with_the_latent(llama, latent_dim, rope_dim):
    assert surgery.convert(llama, latent_dim=latent_dim, dry_run=True).after.layers[0]["rope_dim"] == rope_dim


def test_frequencies_that_barely_turn_in_a_window_get_ordinary_weights(job, out):
    source = tiny.save(
        tiny.build("llama", rope_parameters={"rope_type": "default", "rope_theta": 1e9}), "source"
    )
    surgery.convert(source, latent_dim=16, rope_dim=tiny.HEAD_DIM, latent_norm=True, **job)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert tiny.tensors(out)[name].norm() < 10 * tiny.tensors(source)[name].norm()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_solving_the_values_again_lowers_the_error_of_attention(source, job, monkeypatch):
    errors, refit = [], latent.refit_values

    def watched(first, fitted, statistics, sampled_queries, with_bias):
        second = refit(first, fitted, statistics, sampled_queries, with_bias)
        assert with_bias or not second.value_bias.any()
        values = second.values @ second.down
        values[..., -1] += second.value_bias
        heads = torch.arange(len(values))
        errors.append(
            [sampled_queries.errors(each, heads).total for each in (fitted, replace(fitted, v=values))]
        )
        return second

    monkeypatch.setattr(latent, "refit_values", watched)
    surgery.convert(source, latent_dim=12, **job)
    assert len(errors) == tiny.LAYERS
    assert all(after < before for before, after in errors)


@pytest.mark.parametrize(("family", "normed"), [("llama", False), ("llama", True), ("gpt2", False)])
@pytest.mark.usefixtures("on_cpu")
def test_balancing_changes_nothing_until_the_cache_is_rounded(family, normed, job, monkeypatch):
    seen, fit = [], latent.fit_latent
    monkeypatch.setattr(latent, "fit_latent", lambda *given: seen.append(given) or fit(*given))
    surgery.convert(tiny.save(build(family), "source"), latent_dim=12, latent_norm=normed, **job)
    weights, statistics, shape, _ = seen[-1]
    inputs = statistics.sampled_queries.samples[0].inputs[None, :, :HIDDEN]

    def output(tensors):
        layer = LatentAttention(HIDDEN, 0, shape, 1.0)
        layer.load_state_dict(tensors)
        return layer(inputs, position_embeddings=statistics.sampled_queries.samples[0].position_embeddings)[0]

    monkeypatch.setattr("surgery.methods.latent.balancing.GGML_BLOCK", 5)
    balanced = fit(weights, statistics, shape, 4)
    for name in "balanced_keys", "balanced_latent":
        monkeypatch.setattr(latent, name, lambda part, *_: part)
    plain = fit(weights, statistics, shape, 4)
    assert not torch.allclose(balanced["v_up_proj.weight"], plain["v_up_proj.weight"])
    assert_close(output(balanced), output(plain), **CLOSE)


def test_a_latent_for_a_4_bit_cache_bears_large_constant_keys(job, out, monkeypatch):
    model = build("llama", attention_bias=True)
    with torch.no_grad():
        for block in model.model.layers:  # in the slowest pair, as real models have them
            for bias in block.self_attn.k_proj.bias, block.self_attn.q_proj.bias:
                bias.view(-1, 2, tiny.HEAD_DIM // 2)[..., -1] += 8

    def error():
        surgery.convert(source, latent_dim=24, rope_dim=16, cache_dtype="q4_0", overwrite=True, **job)
        with tiny.rounding(converted := tiny.load(out), 4):
            return (tiny.logits(converted) - tiny.logits(model)).square().mean()

    source = tiny.save(model, "source")
    fitted_for_it = error()
    monkeypatch.setattr(latent, "NOISE", {})
    assert fitted_for_it < 0.6 * error()
