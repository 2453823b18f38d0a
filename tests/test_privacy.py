"""What is written for others holds no local path and no private text."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import surgery
from surgery import SurgeryError
from surgery.provenance.public import for_others
from tests import tiny

FIT = {"tokens": 512, "seq_len": 32, "tune": False}
SECRET = "90210-77"


@pytest.fixture
def private(tmp_path):
    (home := tmp_path / "home-of-someone").mkdir()
    turns = [{"role": "user", "content": SECRET}, {"role": "assistant", "content": tiny.prose(8)}]
    rows = [{"messages": turns}] * 40 + [{"other": SECRET}]
    (home / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tiny.save(tiny.build("llama"), home / "source", chat=True), home / "chat.jsonl"


def leaks(folder, *more):
    words = SECRET, "home-of-someone", str(Path.cwd()), *more
    return [
        (n, word)
        for n, held in tiny.contents(Path(folder)).items()
        for word in words
        if word.encode() in held
    ]


def test_a_recipes_output_has_neither_its_paths_nor_its_prompt(private):
    source, data = private
    stages = [{"convert": {"groups": 2, "method": "fit", **FIT}}, {"uptrain": {"tokens": 64}}, "eval"]
    Path("recipe.yaml").write_text(yaml.safe_dump({"description": SECRET, "stages": stages}))
    scoring = {"eval_data": data, "prompt": SECRET, "quick": True, "windows": 1}
    surgery.run("recipe.yaml", source, data=data, output="out", **scoring)
    assert "Verdict" in Path("out/README.md").read_text()
    assert not leaks("out")


def test_reports_have_neither(private):
    source, data = private
    surgery.eval(source, baseline=source, data=data, quick=True, windows=1, output="report")
    Path("points.yaml").write_text(yaml.safe_dump({"points": [{"groups": 2, "method": "fit", **FIT}]}))
    scoring = {"eval_data": data, "quick": True, "windows": 1, "fp8": False, "max_kl": 9}
    found = surgery.sweep(source, recipe="points.yaml", data=__file__, output="sweep", **scoring)
    assert str(source) in found.best.command
    assert "surgery convert ./source" in Path("sweep/report.md").read_text()
    assert not leaks("report") + leaks("sweep", __file__)


def test_a_text_that_is_not_listed_is_left_out():
    given = {
        "stages": [{"verb": "convert", "note": SECRET, "steps": 3, "data": ["/home/a.txt=2", "org/set"]}]
    }
    kept = {"verb": "convert", "note": "", "steps": 3, "data": ["./a.txt=2", "org/set"]}
    assert for_others(given, ["org/set"]) == {"stages": [kept]}


def test_a_plan_finds_its_source_and_dtype_again_and_refuses_another_source(private, text, monkeypatch):
    source, _ = private
    surgery.convert(source, max_cache="50%", data=text, dtype="bfloat16", output="out", **FIT)
    assert not leaks("out")
    surgery.run("out/plan.yaml", output="again")
    assert (
        tiny.contents(Path("again"))["model.safetensors"] == tiny.contents(Path("out"))["model.safetensors"]
    )
    tiny.edit_tensors(source, lambda tensors: {name: 2 * each for name, each in tensors.items()})
    with pytest.raises(SurgeryError, match="have changed"):
        surgery.run("out/plan.yaml", output="changed")
    assert surgery.run("out/plan.yaml", source, output="asked for").conversion


def test_a_source_beside_the_output_is_found_without_the_cache(private, text):
    source, _ = private
    surgery.convert(source, groups=2, output=source.parent / "pooled")
    shutil.rmtree("cache")
    assert surgery.uptrain(source.parent / "pooled", data=text, tokens=64).teacher == str(source)
