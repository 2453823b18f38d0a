import json
import math
from dataclasses import asdict, replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import surgery
from surgery.checkpoint.reader import TensorReader
from surgery.methods.regression import Regression
from tests import anatomy, tiny

FIT = {"groups": 2, "method": "fit", "tokens": 2048, "dtype": "float32"}


def test_each_layers_error_is_shown_and_recorded(llama, text, out, capsys):
    calibration = surgery.convert(llama, data=text, output=out, **FIT).calibration
    (stage,) = json.loads((out / "surgery.json").read_text())["stages"]
    assert stage["calibration"] == asdict(calibration) | {"data": "./text.txt"}
    shown = capsys.readouterr().err
    assert [report.layer for report in calibration.layers] == [0, 1]
    assert all(f"held-out error {report.error:.3f}" in shown for report in calibration.layers)
    assert " s left" in shown


def test_a_step_that_does_not_help_is_dropped(llama, text, out, monkeypatch):
    solve = Regression.solve
    monkeypatch.setattr(Regression, "solve", lambda *a: [replace(c, weight=c.weight + 1) for c in solve(*a)])
    calibration = surgery.convert(llama, data=text, output=out, tune=False, **FIT).calibration
    assert not any(step.kept for report in calibration.layers for step in report.steps)
    name = "model.layers.1.mlp.down_proj.weight"
    assert tiny.tensors(out)[name].equal(tiny.tensors(llama)[name])
    assert calibration.kl < 0.1


def test_held_out_text_shortens_a_step_that_overshoots(llama, text, monkeypatch):
    solve = Regression.solve
    doubled = lambda *a: [replace(c, weight=2 * c.weight, bias=2 * c.bias) for c in solve(*a)]  # noqa: E731
    monkeypatch.setattr(Regression, "solve", doubled)
    first_step = surgery.convert(llama, data=text, **FIT).calibration.layers[0].steps[0]
    assert (first_step.length, first_step.kept) == (0.5, True)


@pytest.mark.usefixtures("on_cpu")
def test_activations_on_disk_give_the_same_weights(llama, text, tmp_path, monkeypatch):
    monkeypatch.setattr("surgery.calibration.offsets.LEAST_KL", 0)  # they are kept there too
    surgery.convert(llama, data=text, output="held", **FIT)
    spilled = []
    save = surgery.inference.activations.save_tensors
    monkeypatch.setattr("surgery.inference.activations.save_tensors", lambda *a: spilled.append(save(*a)))
    monkeypatch.setattr("surgery.inference.activations.activation_budget", lambda _: 100_000)
    monkeypatch.setattr("surgery.inference.activations.device_budget", lambda _: 0)
    surgery.convert(llama, data=text, output="spilled", **FIT)
    assert spilled
    assert tiny.contents(tmp_path / "spilled") == tiny.contents(tmp_path / "held")


def test_the_whole_model_is_never_held(text, tmp_path, monkeypatch):
    source = tiny.save(tiny.build("llama", num_hidden_layers=6), tmp_path / "deep")
    read, alive, most = TensorReader.read, [], []

    def watched(reader, name):
        tensor = read(reader, name)
        if ".layers." in name:
            alive.append(
                (
                    name.split(".")[2],
                    torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()),
                )
            )
            most.append(len({layer for layer, storage in alive if not storage.expired()}))
        return tensor

    monkeypatch.setattr(TensorReader, "read", watched)
    monkeypatch.setattr("surgery.checkpoint.writer.SHARD_BYTES", 1)
    surgery.convert(source, data=text, **FIT)
    assert max(most) <= 2


def test_a_non_finite_activation_names_its_layer(llama, text, out):
    name = "model.layers.1.mlp.up_proj.weight"
    tiny.edit_tensors(llama, lambda tensors: tensors | {name: tensors[name] * math.inf})
    with pytest.raises(surgery.SurgeryError, match=r"Layer 1 .* non-finite"):
        surgery.convert(llama, data=text, output=out, **FIT)
    assert not out.exists()


def test_attention_that_bf16_would_ruin_runs_in_fp32(text, tmp_path):
    model = tiny.build("gpt_neox")
    (_, (_, key_bias, _)), _ = list(anatomy.attention_views(model))[1]
    key_bias[:, -1] += 3000  # unrotated, so softmax ignores it
    result = surgery.convert(tiny.save(model, tmp_path / "neox"), data=text, **FIT | {"dtype": "bfloat16"})
    assert [report.attention_in_fp32 for report in result.calibration.layers] == [False, True]


@pytest.mark.parametrize("with_bias", [True, False])
def test_streamed_regression_equals_weighted_least_squares(with_bias, monkeypatch):
    monkeypatch.setattr("surgery.methods.regression.GRAM_ROWS", 4)
    torch.manual_seed(0)
    features, residual, scale = torch.randn(300, 10) + 3, torch.randn(300, 5) + 1, torch.rand(300) + 0.5
    regression = Regression(10, 5, torch.device("cpu"), torch.float32)
    for rows in torch.arange(300).split(70):
        regression.add(features[rows], residual[rows], scale[rows])
    damped, exact = regression.solve([1, 1e-9], with_bias)
    assert damped.weight.norm() < exact.weight.norm()
    design = F.pad(features, (0, int(with_bias)), value=1)
    solution = torch.linalg.lstsq(design * scale[:, None], residual * scale[:, None]).solution
    assert_close(exact(features), design @ solution, atol=1e-4, rtol=0)
