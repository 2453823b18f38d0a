"""A card's verdict is about the model as it is, against its original source, at its own context."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import surgery
from surgery import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.hub.upload_files import pack
from tests import tiny

QUICK = {"quick": True, "max_kl": 9.0}
FIT = {"tokens": 512, "seq_len": 32, "tune": False, "dtype": "float32"}


def verdicts(folder):
    """As a push would send them."""
    sent = pack(Path(folder).resolve())
    found = [each["verdict"] for each in json.loads(sent["surgery.json"]).get("evaluations", [])]
    assert (b"Verdict" in sent["README.md"]) == any(found)
    return list(filter(None, found))


@pytest.fixture
def pooled(llama, out):
    surgery.convert(llama, groups=2, context=48, output=out)
    return out


def test_by_default_it_is_judged_against_its_source_at_its_own_context(pooled, llama):
    shutil.move(llama, "elsewhere")
    with pytest.raises(SurgeryError, match="--baseline"):
        surgery.eval(pooled, **QUICK)
    assert surgery.eval(pooled, baseline="elsewhere", **QUICK).context == 48
    assert verdicts(pooled)


@pytest.mark.parametrize("flags", [{"baseline": "out"}, {"baseline": "copy"}, {"context": 32}], ids=str)
def test_another_baseline_or_a_shorter_context_records_no_verdict(pooled, flags):
    shutil.copytree(pooled, "copy", ignore=shutil.ignore_patterns("surgery.json"))
    assert surgery.eval(pooled, **QUICK | flags).verdict
    assert not verdicts(pooled)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
def test_a_change_to_what_was_judged_voids_the_verdict(pooled, name):
    surgery.eval(pooled, **QUICK)
    assert verdicts(pooled)
    (pooled / name).write_text((pooled / name).read_text() + "\n")
    assert not verdicts(pooled)


def test_a_model_that_is_replaced_during_an_evaluation_does_not_get_its_verdict(pooled, llama, monkeypatch):
    score = Evaluator._score

    def replace_then_score(*given):
        surgery.convert(llama, groups=1, context=48, output=pooled, overwrite=True)
        return score(*given)

    monkeypatch.setattr(Evaluator, "_score", replace_then_score)
    surgery.eval(pooled, **QUICK)
    assert not verdicts(pooled)


def test_a_budget_on_an_earlier_output_is_judged_against_the_first_source(pooled, llama, text):
    result = surgery.convert(pooled, max_cache="90%", data=text, output="planned", **FIT)
    assert result.evaluation.baseline.name == str(llama)


@pytest.mark.parametrize(
    "stages",
    [
        [{"convert": {"max_kl": 0.02, **FIT}}],
        [{"convert": {"max_kl": 0.02, **FIT}}, {"eval": {"quick": True}}],
        [{"convert": {"groups": 1}}, {"eval": {"quick": True, "max_kl": 0.01}}, {"eval": {"quick": True}}],
        [{"convert": {"groups": 1}}, {"eval": {"quick": True, "max_kl": 0.01}}, {"uptrain": {"tokens": 64}}],
    ],
)
def test_a_recipe_pushes_no_model_that_misses_a_limit_of_any_stage(pooled, text, stages, monkeypatch):
    monkeypatch.setattr("surgery.hub.push.check_repo", lambda _: None)
    monkeypatch.setattr("surgery.hub.push.push_folder", lambda *_, **__: pytest.fail("It was pushed."))
    Path("recipe.yaml").write_text(yaml.safe_dump({"stages": stages}))
    result = surgery.run("recipe.yaml", pooled, data=text, repo_id="me/model", output="result")
    assert any(each.misses_limits for each in result.evaluations[-2:])


def test_max_kl_fails_without_a_verdict_and_the_same_command_goes_on(llama, text, out, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    job = {"max_kl": 9.0, "data": text, "output": out, **FIT}
    with monkeypatch.context() as patch, pytest.raises(SurgeryError, match="was not evaluated"):
        patch.setattr(Evaluator, "_load", out_of_memory)
        surgery.convert(llama, **job)
    weights = tiny.contents(out)["model.safetensors"]
    monkeypatch.setattr("surgery.conversion.fitting.fit", None)
    result = surgery.convert(llama, **job)
    assert result.evaluation.verdict and result.plan.layers and result.calibration.tokens
    assert tiny.contents(out)["model.safetensors"] == weights
    with pytest.raises(SurgeryError, match="already exists"):
        surgery.convert(llama, **job)
