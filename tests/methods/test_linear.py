import json
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.calibration import state
from surgery.checkpoint.source import Source
from surgery.cli import main
from surgery.methods.linear import fitting
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.shapes import read_shape
from tests import tiny


@pytest.fixture
def job(text, out):
    return {"data": text, "tokens": 2048, "seq_len": 32, "dtype": "float32", "output": out, "tune": False}


def shapes(folder):
    return Source.locate(folder).architecture.layers_of(LinearShape)


def listed(result):
    layers = enumerate(result.after.layers)
    return {layer: read_shape(entry) for layer, entry in layers if entry["kind"] == "linear"}


def test_by_default_there_is_a_key_head_for_each_source_head_and_twice_the_value_heads(source):
    shape = listed(surgery.convert(source, linear_layers=[1], dry_run=True))[1]
    assert (shape.key_heads, shape.value_heads) == (tiny.HEADS, 2 * tiny.HEADS)


@pytest.mark.parametrize("mixer", ["gated-delta", "plain"])
@pytest.mark.parametrize("counts", tiny.HEAD_COUNTS, ids=str)
def test_every_shape_starts_from_a_grouped_source_and_improves(job, out, mixer, counts):
    source = tiny.save(tiny.build("qwen2", num_key_value_heads=2), "source")
    asked = {"mixer": mixer, "key_dim": 4, "value_dim": 12, **tiny.heads(counts)}
    result = surgery.convert(source, linear_layers=[1], **asked, **job)
    assert asked.items() <= vars(shapes(out)[1]).items()
    descent = result.calibration.layers[1].steps[0]
    assert (descent.name, descent.kept) == ("descent", True)
    assert tiny.logits(out).isfinite().all()


def test_a_layer_that_averages_its_context_is_recovered(job, out):
    """Which no map of the current token could do."""
    model = tiny.build("llama", attention_bias=False)
    model.model.layers[0].self_attn.q_proj.weight.data.zero_()
    source = tiny.save(model, "source")
    swapped = surgery.convert(source, linear_layers="0", **job | {"tokens": "16k"}).calibration
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    without = surgery.eval(
        tiny.save(model, "without"), baseline=source, data=job["data"], seq_len=32, speed=False
    )
    assert swapped.kl < 0.25 * without.kl


def test_descent_that_hurts_is_dropped(llama, job, out, monkeypatch):
    monkeypatch.setattr(fitting, "OUTPUT_RATE", 1e3)
    result = surgery.convert(llama, linear_layers="0", **job)
    descent, refit, _ = result.calibration.layers[0].steps
    assert not descent.kept
    assert refit.error_before < 1 < 10 < descent.error_after


@pytest.mark.parametrize("idle", [[0, 2], [1, 3]])
def test_a_share_takes_the_layers_that_matter_least(job, out, idle):
    model = tiny.build("llama", num_hidden_layers=4)
    for layer in idle:
        model.model.layers[layer].self_attn.o_proj.weight.data *= 0.01
    result = surgery.convert(tiny.save(model, "source"), linear_layers="50%", value_ratio="1,4", **job)
    assert {layer: shape.value_heads for layer, shape in shapes(out).items()} == {idle[0]: 4, idle[1]: 16}
    assert sorted(rank.layer for rank in result.calibration.ranking[:2]) == idle
    assert listed(result) == shapes(out)


@pytest.mark.families("llama")
@pytest.mark.unlike_families
def test_the_command_shows_the_ranking_and_when_memory_is_saved(source, text, capsys):
    flags = ["--linear-layers", "50%", "--data", str(text), "--tokens", "512", "--dtype", "bfloat16"]
    main(["convert", str(source), *flags, "--value-heads", "4"], standalone_mode=False)
    shown, warned = capsys.readouterr()
    (layer,) = shapes(Path(f"{source.name}-linear1"))
    assert re.search(rf"^ +{layer} +[0-9.]+ +yes", shown, re.MULTILINE)
    if Source.locate(source).architecture.sliding_windows[layer]:
        assert "The state outweighs the cache" in warned
    else:
        assert "saves memory past" in shown


def test_a_killed_run_resumes_with_its_ranking(llama, job, out, monkeypatch):
    surgery.convert(llama, linear_layers="50%", **job | {"output": "unbroken"})
    save = state.FitState.add_layer

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(state.FitState, "add_layer", save_and_die)
        surgery.convert(llama, linear_layers="50%", **job)
    monkeypatch.setattr("surgery.conversion.fitting.Search", None)
    with pytest.raises(surgery.SurgeryError, match="value_heads"):
        surgery.convert(llama, linear_layers="50%", value_heads=4, **job, resume=True)
    assert surgery.convert(llama, linear_layers="50%", **job, resume=True).calibration.resumed_from_layer == 1
    assert_close(tiny.tensors(out), tiny.tensors(Path("unbroken")), atol=0, rtol=0)


def test_every_layer_can_be_linear_and_in_16_bits(job, out):
    source = tiny.save(tiny.build("gpt_neox").bfloat16(), "source")
    result = surgery.convert(source, linear_layers="100%", **job | {"dtype": "bfloat16", "tune": True})
    assert (result.after.cache_bytes_per_token, result.calibration.ranking) == (0, None)
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {torch.bfloat16}
    measured = surgery.eval(out, baseline=source, data=job["data"], dtype="bfloat16")
    assert measured.break_even_tokens == result.break_even_tokens > 0
    assert surgery.inspect(out).state_bytes == measured.model.state_bytes


def test_repetitive_text_gives_finite_weights(llama, job, out):
    job["data"].write_text("a" * 4096)
    surgery.convert(llama, linear_layers="50%", **job)
    assert tiny.logits(out).isfinite().all()


def test_the_growing_preset_and_a_dry_run(job, out):
    source = tiny.save(tiny.build("llama", num_hidden_layers=6), "source")
    result = surgery.convert(source, linear_layers="0-5", value_ratio="grow", **job, dry_run=True)
    assert [shape.value_heads for shape in listed(result).values()] == [4, 4, 8, 8, 16, 16]
    assert result.estimate.seconds > 0
    assert not out.exists()


@pytest.mark.parametrize("mixer", ["gated-delta", "plain"])
@pytest.mark.parametrize("counts", tiny.HEAD_COUNTS, ids=str)
def test_widening_keeps_the_logits(mixer, counts, out):
    narrow = tiny.hybrid("llama", {1: {"mixer": mixer, **tiny.heads(counts)}}, "narrow")
    result = surgery.convert(narrow, value_heads=16, output=out)
    assert (result.method, shapes(out)[1].value_heads) == ("widen", 16)
    assert all("outweighs" in each or "slower" in each for each in result.warnings)
    assert_close(tiny.logits(out), tiny.logits(narrow), atol=2e-5, rtol=1e-4)


def test_a_recipe_trains_widens_and_trains_the_new_heads(llama, text, out):
    flags = {"data": text, "eval_data": text, "tokens": 512, "seq_len": 32, "dtype": "float32"}
    run = surgery.run("hybrid-widening", llama, **flags, output=out)
    first, second = (each.training for each in run.uptrainings)
    assert second.after.kl < second.before.kl
    assert second.trained_parameters > first.trained_parameters
    ((layer, shape),) = shapes(out).items()
    new_heads = tiny.load(out).model.layers[layer].self_attn.o_proj.weight.view(-1, tiny.HEADS, 2, 8)[:, :, 1]
    assert shape.value_heads == 2 * shape.key_heads and new_heads.abs().min() > 0
    stages = json.loads((out / "surgery.json").read_text())["stages"]
    assert [stage["verb"] for stage in stages] == ["convert", "uptrain"] * 2


def test_an_unquoted_ratio_in_a_recipe_is_a_ratio(llama, text):
    Path("recipe.yaml").write_text("stages:\n- convert:\n    linear_layers: [0, 1]\n    value_ratio: 1:2\n")
    run = surgery.run("recipe.yaml", llama, data=text, dry_run=True)
    assert [shape.value_heads for shape in listed(run.conversion).values()] == [2, 2]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"linear_layers": "1-2"}, "no layer 2. Choose --linear-layers from 0-1"),
        ({"linear_layers": "0-99999999999999"}, "from 0-1"),
        ({"linear_layers": "1-0"}, "names no layers"),
        ({"linear_layers": ""}, "names no layers"),
        ({"linear_layers": 0.5}, "such as 50%"),
        ({"linear_layers": "101%"}, "at most 100%"),
        ({"linear_layers": "10%"}, "is none of them"),
        ({"key_heads": 3}, "Choose --key-heads from 1, 2, 4, 8"),
        ({"value_heads": 6}, "4 key heads. Choose --value-heads from 1, 2, 4, 8"),
        ({"query_heads": 8, "value_heads": 12}, "and 8 query heads"),
        ({"value_ratio": "1:8"}, "0.5 value heads"),
        ({"value_ratio": "1,2"}, "2 entries for 1 linear"),
        ({"value_ratio": "2", "value_heads": 8}, "not both"),
        ({"linear_layers": "100%", "groups": 2}, "no K/V heads to group"),
        ({"linear_layers": None, "value_heads": 8}, "has none"),
        ({"linear_layers": None, "groups": 2, "mixer": "plain"}, "--mixer describes linear layers"),
    ],
)
def test_a_bad_shape_is_refused_from_the_config_alone(llama, out, asked, message):
    (llama / "model.safetensors").unlink()
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.convert(llama, **{"linear_layers": "0"} | asked, output=out)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"groups": 2}, "can only be widened"),
        ({"linear_layers": "0"}, "can only be widened"),
        ({"value_heads": 4}, "already has those"),
        ({"value_heads": 6}, "Ask for 8, 12, 16"),
    ],
)
def test_a_hybrid_can_only_be_widened(out, asked, message):
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.convert(tiny.hybrid("gpt2", {1: {}}, "narrow"), **asked, output=out)
