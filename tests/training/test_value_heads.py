from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.settings.uptrain import UptrainSettings
from surgery.training.value_heads import ValueDropout, overlap
from tests import tiny
from tests.training.test_uptrain import changed, log

LINEAR, SOFTMAX = "model.layers.1.self_attn.", "model.layers.0.self_attn."


@pytest.fixture
def job(job):
    tiny.hybrid("llama", {1: {"value_heads": 8}}, "hybrid")
    return job | {"model": "hybrid", "teacher": "hybrid-source"}


def first_step(job, **settings):
    """How far it moved each tensor. Adam's first step is its rate."""
    surgery.uptrain(**job | {"tokens": 128}, **settings, overwrite=True)
    before, after = tiny.tensors(Path(job["model"])), tiny.tensors(Path(job["output"]))
    return {name: (after[name] - before[name]).abs().max().item() for name in before}


@pytest.mark.parametrize("train", ["attention", "all", "lora"])
def test_a_hybrid_trains(job, train):
    training = surgery.uptrain(**job, train=train, lr=2e-2).training
    assert training.after.kl < 0.9 * training.before.kl
    assert (f"{LINEAR}A_log" in changed("hybrid", job["output"])) == (train != "lora")
    assert f"{LINEAR}z_proj.weight" in changed("hybrid", job["output"])


def test_key_and_value_paths_have_their_own_rates(job):
    moved = first_step(job, lr={"default": 0, "k": 1e-3, "v": 1e-2})
    paths = {
        0: ["q_proj.weight", "q_taps", "o_proj.weight"],
        1e-3: ["k_proj.weight", "k_taps"],
        1e-2: ["v_proj.weight", "v_taps", "z_proj.weight", "a_proj.weight", "b_proj.weight", "A_log"],
    }
    for rate, names in paths.items():
        assert [moved[LINEAR + name] for name in names] == pytest.approx([rate] * len(names), rel=0.01)


def test_the_preset_scales_linear_values_by_the_root_of_their_ratio(job):
    plain, scaled = first_step(job), first_step(job, scale_value_lr=True)
    for name, factor in ((f"{LINEAR}v_proj", 2), (f"{LINEAR}k_proj", 1), (f"{SOFTMAX}v_proj", 1)):
        assert scaled[f"{name}.weight"] == pytest.approx(factor * plain[f"{name}.weight"], rel=1e-3)


def test_clipping_holds_back_the_key_and_value_paths_alone(job):
    moved = first_step(job, lr=1e-2, clip={"k": 1e-11, "v": 1e-11})
    held = {name.removeprefix(LINEAR) for name in moved if name.startswith(LINEAR) and moved[name] > 1e-4}
    assert held == {"q_proj.weight", "q_taps", "o_proj.weight"}


@torch.no_grad()
def test_dropout_removes_whole_heads_and_rescales_the_rest(job):
    model, seen = tiny.load(Path("hybrid")), []
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, given, __: seen.append(given[0]))
    with ValueDropout(model, UptrainSettings(value_dropout=0.25)).applied(0, list(range(50))):
        model(tiny.tokens(50))
    model(tiny.tokens(50))
    factors = (seen[0] / seen[1]).view(50, -1, 8, 6)
    assert_close(factors, factors[:, :1, :, :1].expand_as(factors))
    assert_close(factors[factors > 0], torch.full_like(factors[factors > 0], 4 / 3))
    assert (factors == 0).float().mean() == pytest.approx(0.25, abs=0.06)


def test_dropout_is_the_same_however_the_batch_is_divided_and_spares_held_out_text(job, out):
    plain = surgery.uptrain(**job | {"output": "plain"}).training
    dropped = surgery.uptrain(**job, value_dropout=0.5).training
    surgery.uptrain(
        **job | {"output": "frugal"}, value_dropout=0.5, micro_batch_size=1, gradient_checkpointing=True
    )
    assert dropped.before == plain.before
    assert log(out)[1]["loss"] != log("plain")[1]["loss"]
    assert_close(tiny.logits(Path("frugal")), tiny.logits(out), atol=1e-3, rtol=1e-3)


def test_overlap_is_one_for_a_rotated_copy_and_zero_for_orthogonal_heads():
    head, turn = torch.randn(4, 16), torch.linalg.qr(torch.randn(4, 4)).Q
    assert overlap(torch.stack([head, 3 * turn @ head])[None]) == pytest.approx(1)
    assert overlap(torch.eye(16).view(1, 4, 4, 16)) == 0


def test_the_penalty_parts_value_heads(job):
    def trained(strength):
        surgery.uptrain(**job, orthogonality=strength, lr=1e-2, overwrite=True)
        return overlap(tiny.tensors(Path(job["output"]))[f"{LINEAR}v_proj.weight"].view(2, 4, 6, -1))

    assert trained(0) > 1.5 * trained(10)
    logged = [row["value_overlap"] for row in log(job["output"]) if "loss" in row]
    assert logged == sorted(logged, reverse=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "pooled", "value_dropout": 0.1}, "--value-dropout acts on linear layers"),
        ({"model": "even", "orthogonality": 1}, "share a key head"),
        ({"train": "lora", "orthogonality": 1}, "freezes"),
        ({"value_dropout": 1}, "less than 1"),
    ],
)
def test_an_option_with_nothing_to_act_on_is_refused(job, changes, message):
    tiny.hybrid("llama", {1: {"value_heads": 2}}, "even")
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.uptrain(**job | changes)
