import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import surgery
from surgery import SurgeryError
from surgery.cli import main
from surgery.conversion.warnings import _too_much
from surgery.inference.call import Heads
from surgery.inference.decoding import advance, cache_bytes
from surgery.methods import summaries
from surgery.methods.sinks import sink_stand_in
from surgery.modeling import window_kernel
from surgery.modeling.summary import Summary
from surgery.modeling.window_kernel import Places, Reach
from surgery.modeling.window_shape import WindowShape
from surgery.results.calibration import SearchPoint
from tests import anatomy, tiny


@pytest.fixture
def job(text, out):
    return {"data": text, "tokens": 1024, "seq_len": 32, "window": 3, "dtype": "float32", "output": out}


def dense(query, key, value, reach, cap):
    """With a whole mask, and the sink as one more key."""
    key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
    places = torch.arange(key.shape[2])
    distance = places[:, None] - places
    logits = 0.3 * query @ key.mT
    logits = logits if cap is None else cap * (logits / cap).tanh()
    weights = logits.exp() * ((distance >= 0) & ((distance < reach.window) | (places < reach.first_tokens)))
    sink = 0 if reach.sink_logits is None else reach.sink_logits.exp()[:, None, None]
    total, mixed = weights.sum(dim=-1, keepdim=True) + sink, weights @ value
    if summary := reach.summary:
        unseen = ((distance >= reach.window) & (places >= reach.first_tokens)).sum(dim=1, keepdim=True)
        mass = summary.logits.exp()[:, None, None] * unseen ** summary.slopes[:, None, None] * (unseen > 0)
        total, mixed = total + mass, mixed + mass * summary.values[:, None]
        if summary.first_keys is not None:
            mass = (0.3 * query @ summary.first_keys[..., None]).exp() * (unseen > 0)
            total, mixed = total + mass, mixed + mass * summary.first_values[:, None]
    return (mixed / total).transpose(1, 2)


SUMMARY = Summary(torch.arange(4.0) - 2, torch.arange(4.0) / 3, torch.arange(24.0).view(4, 6).sin())
REACHES = [Reach(5), Reach(1, 4), Reach(9, 2), Reach(5, 0, torch.arange(4.0))]
REACHES += [Reach(5, 2, None, SUMMARY), Reach(3, 4, torch.arange(4.0), SUMMARY)]
REACHES += [
    Reach(5, 0, None, SUMMARY._replace(first_keys=SUMMARY.values.cos(), first_values=-SUMMARY.values))
]


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("reach", REACHES)
def test_the_kernel_equals_dense_attention_whole_in_part_and_packed(reach, cap, monkeypatch):
    monkeypatch.setattr(window_kernel, "BLOCK", 4)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, heads, 30, 6) for heads in (4, 2, 2))
    expected = dense(query, key, value, reach, cap)
    assert_close(window_kernel.attend(query, key, value, 0.3, reach, cap), expected)
    assert_close(window_kernel.attend(query[:, :, -7:], key, value, 0.3, reach, cap), expected[:, -7:])

    lengths = [13, 1, 16]
    places = Places(
        torch.cat(list(map(torch.arange, lengths)))[None],
        torch.arange(3).repeat_interleave(torch.tensor(lengths))[None],
    )
    apart = [
        dense(*parts, reach, cap)
        for parts in zip(*(t.split(lengths, 2) for t in (query, key, value)), strict=True)
    ]
    assert_close(window_kernel.attend(query, key, value, 0.3, reach, cap, places), torch.cat(apart, dim=1))


@torch.no_grad()
def test_first_tokens_change_no_weight_and_the_cache_holds_only_them_and_the_window(
    llama, job, out, monkeypatch
):
    result = surgery.convert(llama, window_layers="0-1", **job | {"window": 6})
    kept = {name: tensor for name, tensor in tiny.tensors(out).items() if ".summary_" not in name}
    assert_close(kept, tiny.tensors(llama), atol=0, rtol=0)
    assert json.loads((out / "config.json").read_text())["surgery"]["format_version"] == 4

    model, tokens, places = tiny.load(out), tiny.tokens(2, 60), torch.arange(60)
    distance = places[:, None] - places
    mask = (distance >= 0) & ((distance < 6) | (places < 4))
    masked = tiny.load(llama)(tokens, attention_mask=mask[None, None]).logits
    ours, whole = model(tokens).logits, tiny.load(llama)(tokens).logits
    assert_close(ours[:, :10], whole[:, :10])
    assert not torch.allclose(ours, masked)
    for layer in model.model.layers:
        layer.self_attn.summary_logits.fill_(summaries.UNUSED_LOGIT)
    assert_close(model(tokens).logits, masked)

    keys, mixed = [], window_kernel._mixed
    monkeypatch.setattr(window_kernel, "BLOCK", 8)
    monkeypatch.setattr(
        window_kernel, "_mixed", lambda q, k, *more: keys.append(k.shape[2]) or mixed(q, k, *more)
    )
    _, cache = advance(model, tokens)
    assert max(keys) < 8 + 6 + 4
    assert cache_bytes(cache) == 2 * result.after.cache_bytes == 2 * result.before.cache_bytes * 10 // 64
    held = (layer.groups[0].tensors["keys"] for layer in cache.layers)
    assert all(keys.untyped_storage().nbytes() == keys.nbytes for keys in held)


def test_the_search_takes_the_layers_that_matter_least_and_prints_its_curve(text, capsys, monkeypatch):
    model = tiny.build("llama", num_hidden_layers=6)
    for layer in (0, 3, 4):
        model.model.layers[layer].self_attn.o_proj.weight.data *= 0.01
    source = tiny.save(model, "source")
    main(
        ["convert", str(source), "--window-layers", "50%", "--window", "3", "--data", str(text)],
        standalone_mode=False,
    )
    shown = capsys.readouterr()
    assert (
        "Windowed layers 0, 3, 4" in shown.out
        and "Step of the search" in shown.out
        and "can bear" not in shown.err
    )
    monkeypatch.setattr("surgery.conversion.warnings.DEFAULT_MAX_KL", 0.001)
    result = surgery.convert(source, window_layers="84%", window=3, data=text)
    curve = result.calibration.curve
    assert [len(point.layers) for point in curve[:4]] == [0, 3, 4, 4] and len(result.chosen_layers) == 5
    assert curve[-1].cache_share == pytest.approx(result.after.cache_bytes / result.before.cache_bytes)
    assert "can bear" in result.warnings[0]


def test_a_short_search_and_a_loss_that_it_saw_are_warned_of(tmp_path, monkeypatch):
    source = tiny.save(tiny.build("llama", max_position_embeddings=2048), "roomy")
    monkeypatch.setattr("surgery.text.spec.SHORTEST_SEARCH", 256)
    job = {"window_layers": "50%", "window": 16, "tokens": 3072, "seq_len": 256, "dtype": "float32"}
    result = surgery.convert(source, **job, context=2048, output=tmp_path / "short")
    assert "read 614 tokens at a time, and the model may lose more at 2,048" in result.warnings[-1]
    whole = surgery.convert(source, **job, context=600, output=tmp_path / "whole")
    assert not any("at a time" in warning for warning in whole.warnings)

    curve = [SearchPoint([], 1, 0, 0, 0.7), SearchPoint([1], 0.5, 0.3, 0.1, 0.5)]
    found = replace(result.calibration, curve=curve, kl_by_kind={"prose": 0.01})
    assert "KL 0.30 in the search" in _too_much(found, exact_search=True)
    assert _too_much(found, exact_search=False) is None


@pytest.mark.parametrize(("sink", "slope"), [(True, 0), (False, 1)])
def test_a_summary_takes_the_place_of_a_later_sink_or_of_an_average_over_the_text(sink, slope):
    def drawn(seed):
        torch.manual_seed(seed)
        query, key, value = (torch.randn(1, heads, 400, 8) for heads in (4, 2, 2))
        query[..., 0] = 3
        if sink:
            key[:, :, 4, 0], value[:, :, 4] = 12, 0.5
        return Heads(query, key, value, 0.3 if sink else 0.01, None, None, None)

    reach, unseen = Reach(8, 4), drawn(1)
    summary = summaries.fit_summary(summaries.Samples.of(drawn(0), reach))
    errors = [
        (unseen.attended(each) - unseen.attended()).norm() for each in (Reach(8, 4, None, summary), reach)
    ]
    assert errors[0] < 0.5 * errors[1]
    assert summary.slopes.mean() == pytest.approx(slope, abs=0.3)


def test_a_constant_first_token_is_as_good_as_a_real_one_that_never_changes():
    def drawn(seed):
        torch.manual_seed(seed)
        query, key, value = (torch.randn(1, heads, 200, 8) for heads in (4, 2, 2))
        key[:, :, 0], value[:, :, 0] = 4 * torch.eye(2, 8) + 1, torch.eye(2, 8)
        return Heads(query, key, value, 1.0, None, None, None)

    unseen, errors = drawn(1), {}
    for sink, kept in (("first", 1), ("constant", 0)):
        attend = summaries.summary_stand_in(WindowShape(4, 2, 8, 8, sink, kept, summary=True), drawn(0))
        errors[sink] = (attend(unseen) - unseen.attended()).norm()
    assert errors["constant"] < 1.05 * errors["first"]
    assert errors["constant"] < 0.7 * (unseen.attended(Reach(8)) - unseen.attended()).norm()


@torch.no_grad()
def test_a_constant_first_token_changes_no_weight_and_no_text_within_the_window(llama, job, out, capsys):
    result = surgery.convert(
        llama, window_layers="0-1", sink="constant", engine="vllm", **job | {"window": 6}
    )
    source, converted = tiny.tensors(llama), tiny.tensors(out)
    assert_close({name: converted[name] for name in source}, source, atol=0, rtol=0)
    ours, whole = (tiny.load(each)(tiny.tokens(2, 20)).logits for each in (out, llama))
    assert_close(ours[:, :6], whole[:, :6])
    assert not torch.allclose(ours[:, 6], whole[:, 6])
    assert "--model-impl transformers" in result.serve["vllm"][0]
    assert "will not export" not in capsys.readouterr().err
    with pytest.raises(SurgeryError, match="Refit it with"):
        surgery.export(out)
    surgery.convert(out, sink="logit", **job | {"window": None, "output": "refitted"})
    assert surgery.export("refitted", output="stock").model_type == "granite_swa"
    with pytest.raises(SurgeryError, match="Use --sink fitted"):
        surgery.convert(
            tiny.save(tiny.build("cohere"), "cohere"), window_layers="0", window=4, sink="constant"
        )


@pytest.mark.parametrize("sink", ["first", "constant", "fitted"])
def test_a_summary_follows_heads_that_are_regrouped_and_values_that_are_balanced(sink, text):
    source = tiny.save(anatomy.disguise_heads(anatomy.repeat_heads(tiny.build("llama"), 2)), "source")
    job = {"data": text, "tokens": 2048, "seq_len": 32, "dtype": "float32", "tune": False}
    plans = {
        "plain": {"layers": f"0-1: window 3 {sink}"},
        "grouped": {"layers": f"0-1: window 3 {sink} heads 2"},
    }
    kls = {
        name: surgery.convert(source, output=name, **plan, **job).calibration.kl
        for name, plan in plans.items()
    }
    assert kls["grouped"] < 1.3 * kls["plain"]
    surgery.convert(source, output="balanced", cache_dtype="fp8", **plans["plain"], **job)
    plain, balanced, whole = (tiny.logits(Path(each)) for each in ("plain", "balanced", source))
    assert (balanced - plain).norm() < 0.3 * (whole - plain).norm()


def test_a_sink_logit_takes_the_place_of_a_first_token_that_is_a_sink():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, 200, 8) for heads in (4, 2, 2))
    query[..., 0] += 3
    key[:, :, 0, 0] = 6
    heads = Heads(query, key, value, 0.3, None, None, None)
    kept = heads.attended(Reach(16, 1))
    errors = [
        (each - kept)[:, 16:].norm() for each in (sink_stand_in(16, heads)(heads), heads.attended(Reach(16)))
    ]
    assert errors[0] < 0.35 * errors[1]


@pytest.mark.parametrize(
    ("family", "changes", "sink", "model_type"),
    [
        ("llama", {}, "logit", "granite_swa"),
        ("mistral", {"sliding_window": None}, "logit", "granite_swa"),
        ("qwen2", {"use_sliding_window": False}, "logit", "granite_swa"),
        ("llama", {"attention_bias": False, "mlp_bias": False}, "none", "ministral"),
        ("qwen2", {"use_sliding_window": False}, "none", "qwen2"),
        ("qwen3", {}, "none", "mellum"),
    ],
)
def test_first_tokens_are_refitted_without_a_search_and_then_export(
    family, changes, sink, model_type, job, out
):
    first = surgery.convert(tiny.save(tiny.build(family, **changes), "source"), window_layers="50%", **job)
    with pytest.raises(SurgeryError, match="Refit it with"):
        surgery.export(out)
    refitted = surgery.convert(out, sink=sink, **job | {"window": None, "output": "refitted"})
    assert (refitted.after.windows, refitted.calibration.ranking) == (first.after.windows, None)
    assert surgery.export("refitted", output="stock").model_type == model_type
    assert_close(
        tiny.logits(AutoModelForCausalLM.from_pretrained("stock")),
        tiny.logits(Path("refitted")),
        atol=1e-4,
        rtol=0,
    )


def test_windows_are_trained_evaluated_and_described(llama, job, out):
    surgery.run("window", llama, sink="logit", **job | {"speed": False})
    trained = surgery.uptrain(out, data=job["data"], tokens=2048, seq_len=32, output="trained").training
    assert trained.after.kl < trained.before.kl
    assert "a sink logit for each head" in Path("trained/README.md").read_text("utf-8")
    assert surgery.inspect("trained").description[0].startswith("Windowed layers")
    result = surgery.eval("trained", baseline=llama, dtype="float32")
    assert result.cache_share == (64 + 3) / 128 and len(result.rivals) == 4
    assert result.model.decode_tokens_per_second > 0


def test_shares_of_linear_and_windowed_layers_divide_the_layers(job):
    source = tiny.save(tiny.build("llama", num_hidden_layers=4), "source")
    after = surgery.convert(source, window_layers="50%", linear_layers="25%", tune=False, **job).after
    assert ([each["kind"] for each in after.layers].count("linear"), after.windows.count(3)) == (1, 2)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"window_layers": "0"}, "256 tokens.*saves nothing at a context of 64"),
        ({"window_layers": "0", "window": 16, "context": 20}, "saves nothing at a context of 20"),
        ({"window_layers": "0", "window": 8}, "window of 8 already"),
        ({"window_layers": "100%", "window": 8}, "only 1 are neither"),
        ({"window_layers": "0-1,1", "window": 2}, "names layer 1 twice"),
        ({"window_layers": "1", "linear_layers": "1", "window": 2}, "Layer 1 is named twice"),
        ({"window_layers": "2", "window": 2}, "no layer 2"),
        ({"window": 2, "groups": 1}, "Say which"),
        ({"window_layers": "1", "window": 8, "sink": "first", "engine": "vllm"}, "a window's summary"),
    ],
)
def test_a_window_that_cannot_work_is_refused(asked, message):
    with pytest.raises(SurgeryError, match=message):
        surgery.convert(tiny.save(tiny.build("ministral"), "source"), **asked)
