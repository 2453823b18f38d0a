from pathlib import Path

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional as F
from torch.testing import assert_close

import surgery
from surgery.calibration import tuning
from surgery.calibration.held_out import HeldOutScores
from tests import tiny

FIT = {"groups": 2, "method": "fit", "tokens": 4096, "dtype": "float32"}


@pytest.mark.families("llama", "gpt2", "phi3")
@pytest.mark.usefixtures("on_cpu")
def test_gradients_block_by_block_equal_the_whole_models(source, text, monkeypatch):
    tuners, batches, gradients = [], [], []
    tune = tuning.Tuner.tune

    def watched(tuner, calibration_text, *rest):
        tuners.append(tuner)
        batches.append(calibration_text.batches[0].tokens[: 1024 // tiny.POSITIONS])
        return tune(tuner, calibration_text, *rest)

    def stand_still(_, parameters, rate):
        gradients.append({name: parameter.grad for name, parameter in parameters.items()})
        for parameter in parameters.values():
            parameter.grad = None

    monkeypatch.setattr(tuning.Tuner, "tune", watched)
    monkeypatch.setattr("surgery.calibration.offsets.LEAST_KL", float("inf"))
    monkeypatch.setattr(tuning._Descent, "step", stand_still)
    surgery.convert(source, data=text, output="still", **FIT)

    gains, model, original = tuners[0]._gains, tiny.load(Path("still")), tiny.load(source)
    family = tuners[0]._runner.reader.architecture.family
    final_norm = f"{family.base}.{family.final_norm}.weight"
    weights = {name: gains.final_norm(t) for name, t in model.named_parameters() if name == final_norm}
    for layer in range(tiny.LAYERS):
        weights |= gains.block(layer, model.state_dict(), original.state_dict())
    ours, theirs = functional_call(model, weights, batches[0]).logits, original(batches[0]).logits
    F.kl_div(
        ours.flatten(0, 1).log_softmax(-1), theirs.flatten(0, 1).softmax(-1), reduction="batchmean"
    ).backward()
    assert_close(
        gradients[0], {name: each.grad for name, each in gains.parameters.items()}, atol=1e-6, rtol=1e-3
    )


@pytest.mark.exhaustive
def test_tuning_lowers_kl_on_other_text(llama, text):
    Path("other.txt").write_text(tiny.prose(seed=1), encoding="utf-8")
    kl = {}
    for tune in (False, True):
        result = surgery.convert(
            llama, data=text, tune=tune, overwrite=True, **FIT | {"groups": 1, "tokens": "16k"}
        )
        kl[tune] = surgery.eval(
            result.output, baseline=llama, data="other.txt", windows=64, speed=False, dtype="float32"
        ).kl
    assert result.calibration.tuning.kept
    assert kl[True] < kl[False]


def test_tuning_that_does_not_help_is_dropped(llama, text, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "RATE", 20)
    tuned = surgery.convert(llama, data=text, output="tuned", **FIT).calibration
    assert "so it is dropped" in capsys.readouterr().err
    plain = surgery.convert(llama, data=text, output="plain", tune=False, **FIT).calibration
    assert (tuned.tuning.kept, plain.tuning, tuned.kl) == (False, None, pytest.approx(plain.kl))
    assert_close(tiny.tensors(Path("tuned")), tiny.tensors(Path("plain")), atol=0, rtol=0)


@pytest.mark.parametrize("least_kl", [0, float("inf")])
def test_keys_move_only_in_a_badly_damaged_model(llama, text, monkeypatch, least_kl):
    monkeypatch.setattr("surgery.calibration.offsets.LEAST_KL", least_kl)
    monkeypatch.setattr("surgery.calibration.held_out.HeldOutScores.improves_on", lambda *_: True)
    name = "model.layers.0.self_attn.k_proj.weight"
    results = (
        surgery.convert(llama, data=text, output=str(tune), tune=tune, **FIT) for tune in (False, True)
    )
    assert torch.equal(*(tiny.tensors(Path(each.output))[name] for each in results)) == bool(least_kl)


def test_the_share_of_the_change_that_passes_on_held_out_text_is_written(llama, text, monkeypatch):
    monkeypatch.setattr("surgery.calibration.offsets.LEAST_KL", 0)
    scored, score = [], HeldOutScores.of
    monkeypatch.setattr(
        HeldOutScores, "of", lambda *given, **named: scored.append(score(*given, **named)) or scored[-1]
    )
    written = []
    for passing in range(1 + len(tuning.SHARES)):  # the first is before distilling
        scored.clear()
        monkeypatch.setattr(HeldOutScores, "improves_on", lambda own, _, n=passing: own is scored[n])
        result = surgery.convert(llama, data=text, output=str(passing), **FIT)
        assert result.calibration.kl == scored[passing].figures()["kl"]
        written.append(tiny.tensors(Path(result.output)))
    moved = "model.layers.1.input_layernorm.weight", "model.layers.0.self_attn.k_proj.weight"
    for place, name in enumerate(moved):  # by a gain, and by an offset
        none, whole, *others = (each[name] for each in written)
        assert not torch.equal(whole, none)
        assert_close(
            others, [none.lerp(whole, shares[place]) for shares in tuning.SHARES[1:]], atol=1e-6, rtol=1e-5
        )
