"""Runs that a released version left unfinished are continued, and its sweep points are reused."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import surgery
from tests import tiny

FROZEN = Path(__file__).parents[1] / "frozen/runs-v1"
RUNS = json.loads((FROZEN / "runs.json").read_text())


@pytest.fixture(autouse=True)
def saved_work(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    # A recipe's finished stage names its source by an absolute path.
    record = tmp_path / ".recipe.resume/stage-1/surgery.json"
    record.write_text(record.read_text().replace("/released", str(tmp_path)))


def run_again(name, **changes):
    return getattr(surgery, RUNS[name]["verb"])(**RUNS[name]["arguments"] | changes, output=name)


@pytest.mark.parametrize("name", ["fit", "hybrid", "latent"])
def test_an_unfinished_fit_keeps_its_layer_and_its_text(name):
    saved = load_file(FROZEN / f".{name}.resume/layer-0.safetensors")
    calibration = run_again(name, resume=True).calibration
    assert (calibration.resumed_from_layer, calibration.data_sha256) == (1, RUNS[name]["data_sha256"])
    written = tiny.tensors(Path(name))
    assert_close({key: written[key] for key in saved}, saved, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["trained", "distilled", "recipe"])
def test_unfinished_training_ends_as_it_would_have(name):
    result = run_again(name, resume=True)
    if name == "recipe":
        assert result.conversion is None
        (result,) = result.uptrainings
    assert (result.resumed_from_step, result.training.data_sha256) == (2, RUNS[name]["data_sha256"])
    expected = load_file(FROZEN / "logits.safetensors")[name]
    assert_close(tiny.logits(Path(name))[:, -1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("change", ["weights", "text"])
def test_a_recipes_finished_stage_is_checked_against_what_it_copied_and_read(change):
    if change == "text":
        Path(RUNS["recipe"]["arguments"]["data"]).write_text(tiny.prose(seed=5), encoding="utf-8")
    else:
        tiny.edit_tensors(Path("source"), lambda old: {name: 2 * tensor for name, tensor in old.items()})
    with pytest.raises(surgery.SurgeryError, match=f"differs in the .*{change}"):
        run_again("recipe", resume=True)


def test_points_whose_training_text_was_known_only_by_its_path_are_made_again():
    points = run_again("trained-sweep").points
    assert [point.name for point in points] == list(RUNS["trained-sweep"]["points"])
    assert all(point.evaluation.context for point in points)


def test_a_sweeps_points_are_neither_made_nor_scored_again(capsys):
    name = "sweep"
    points = run_again(name).points
    assert {point.name: [point.kl, point.cache_bytes] for point in points} == RUNS[name]["points"]
    assert all("earlier version" in " ".join(point.evaluation.verdict.reasons) for point in points)
    assert "Running" not in capsys.readouterr().err
