"""What a released version stored still opens, and all of its work is kept."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import surgery
from surgery.checkpoint.source import Source
from surgery.hub.upload_files import pack
from surgery.training.loop import Loop
from tests import tiny

FROZEN = Path(__file__).parents[1] / "frozen"
FIRST, SECOND = "runs-v1", "runs-v2"


def restore(release):
    """Into the current folder. Returns what that release's runs were given, and what they gave."""
    shutil.copytree(FROZEN / release, ".", dirs_exist_ok=True)
    for path in (Path(".recipe.resume/stage-1/surgery.json"), *Path().glob("plan.yaml")):
        path.write_text(path.read_text().replace("/released", str(Path.cwd())))  # of the source
    return json.loads(Path("runs.json").read_text())


def run_again(runs, name, **changes):
    return getattr(surgery, runs[name]["verb"])(**runs[name]["arguments"] | changes, output=name)


def assert_ends_as_it_would_have(name, folder=None):
    expected = load_file("logits.safetensors")[name]
    assert_close(tiny.logits(Path(folder or name))[:, -1], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("release", "name"),
    [(FIRST, "fit"), (FIRST, "hybrid"), (FIRST, "latent"), (SECOND, "budget"), (SECOND, "windows")],
)
def test_an_unfinished_fit_keeps_its_layer(release, name, monkeypatch, capsys):
    runs = restore(release)
    monkeypatch.setattr("surgery.conversion.fitting.Search", None)  # nothing is searched again
    saved = load_file(f".{name}.resume/layer-0.safetensors")
    result = run_again(runs, name, resume=True, tune=name == "windows")
    written, same_text = tiny.tensors(Path(name)), result.calibration.data_sha256 == runs[name]["data_sha256"]
    assert_close({key: written[key] for key in saved}, saved, atol=0, rtol=0)
    assert result.calibration.resumed_from_layer == 1
    assert ("today's text" in capsys.readouterr().err) != same_text
    assert same_text or release == FIRST
    assert name != "budget" or [each.shape for each in result.plan.layers] == runs[name]["layers"]


@pytest.mark.parametrize("name", ["budget", "windows", "trained", "distilled", "recipe"])
def test_the_second_releases_runs_end_as_they_would_have(name):
    run_again(restore(SECOND), name, resume=True)
    assert_ends_as_it_would_have(name)


@pytest.mark.parametrize("release", [FIRST, SECOND])
@pytest.mark.parametrize("name", ["trained", "distilled", "recipe"])
def test_unfinished_training_keeps_its_weights_its_moments_and_its_step(release, name, monkeypatch, capsys):
    runs, restored, step = restore(release), {}, Loop._step
    (saved,) = map(load_file, Path(f".{name}.resume").glob("step-*/*.safetensors"))

    def watched(loop, *given):
        for key, tensor in loop.optimiser.state():
            restored.setdefault(key, tensor.detach().clone())
        return step(loop, *given)

    monkeypatch.setattr(Loop, "_step", watched)
    result = run_again(runs, name, resume=True)
    if name == "recipe":
        assert result.conversion is None
        (result,) = result.uptrainings
    assert_close(restored, saved, atol=0, rtol=0)
    assert result.resumed_from_step == 2 < result.steps
    assert ("first release" in capsys.readouterr().err) == (release == FIRST)


@pytest.mark.parametrize(
    ("release", "name", "change"),
    [
        (FIRST, "fit", {"groups": 1}),
        (FIRST, "trained", {"seed": 1}),
        (FIRST, "recipe", {"groups": 1}),
        (SECOND, "windows", {"window": 6}),
        (SECOND, "windows", {"data": "other.txt"}),
        (SECOND, "windows", {"groups": 2}),
        (SECOND, "budget", {"max_cache": "30%"}),
        (SECOND, "trained", {"data": "other.txt"}),
        (SECOND, "trained", {"teacher": "pooled"}),
        (SECOND, "recipe", {"data": "other.txt"}),
    ],
    ids=str,
)
def test_other_settings_are_still_refused(release, name, change):
    with pytest.raises(surgery.SurgeryError, match="The unfinished run"):
        run_again(restore(release), name, resume=True, **change)


@pytest.mark.parametrize(("release", "name"), [(FIRST, "hybrid"), (FIRST, "recipe"), (SECOND, "budget")])
def test_other_weights_are_still_refused(release, name):
    runs = restore(release)
    tiny.edit_tensors(Path("source"), lambda old: {name: 2 * tensor for name, tensor in old.items()})
    with pytest.raises(surgery.SurgeryError, match=r"differs in the (model|teacher)"):
        run_again(runs, name, resume=True)


@pytest.mark.parametrize("name", ["sweep", "trained-sweep"])
def test_the_first_releases_points_stay_in_the_file_and_are_measured_again(name):
    def saved():
        points = json.loads(Path(name, "points.json").read_text())["points"]
        return {key: [each["kl"] for each in point["evaluations"]] for key, point in points.items()}

    runs, before = restore(FIRST), saved()
    points = run_again(runs, name, quick=True).points
    assert [point.name for point in points] == list(runs[name]["points"])
    assert all(point.evaluation.context for point in points)
    assert before.items() < saved().items()


def test_the_second_releases_points_are_neither_made_nor_scored_again(capsys):
    runs = restore(SECOND)
    points = run_again(runs, "sweep").points
    assert {point.name: [point.kl, point.cache_bytes] for point in points} == runs["sweep"]["points"]
    assert "Running" not in capsys.readouterr().err


def test_a_stored_plan_makes_its_model():
    restore(SECOND)
    surgery.run("plan.yaml", device="cpu", dtype="float32", chat=False, output="planned")
    assert_ends_as_it_would_have("budget", "planned")


def test_a_recipe_with_fp8_cache_still_rounds_it(llama):
    Path("old.yaml").write_text("stages: [convert: {groups: 2}, eval: {fp8_cache: true, quick: true}]")
    assert surgery.run("old.yaml", llama, output="out").evaluations[0].cache_bits == 8
    assert "not evaluated" in Path("out/README.md").read_text()


@pytest.mark.parametrize("name", ["summary-v4", "constant-v4"])
def test_a_recorded_verdict_stays_in_the_card(name):
    (evaluation,) = json.loads((FROZEN / name / "surgery.json").read_text())["evaluations"]
    card = pack(FROZEN / name)["README.md"].decode()
    assert evaluation["verdict"]["decision"] in card and f"{evaluation['kl']:.4f}" in card


def test_the_first_releases_evaluation_stays_in_the_card(out):
    shutil.copytree(FROZEN / "stock", out)
    record, measured = json.loads((out / "surgery.json").read_text()), {"perplexity": 12.5, "recall": None}
    conditions = {"data": "a.txt", "seq_len": 32, "windows": 2, "dtype": "float32", "baseline": "gpt2"}
    figures = {"kl": 0.25, "measured": measured, "baseline_measured": measured}
    record["evaluations"] = [conditions | figures | {"weights_sha256": Source.locate(out).sha256}]
    (out / "surgery.json").write_text(json.dumps(record))
    assert "| KL | 0.2500 |" in pack(out)["README.md"].decode()
