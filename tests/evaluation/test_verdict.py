import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import surgery
from surgery import SurgeryError
from surgery.cli import main
from surgery.common.progress import track
from surgery.data.shipped import shipped_texts
from surgery.evaluation import evaluator
from surgery.evaluation.comparison import change, share_change
from surgery.evaluation.subject import head_inputs
from surgery.evaluation.verdict import judged
from surgery.results.evaluation import Chat, Evaluation, Interval, Measurements, RecallKept, Rival
from surgery.settings.measuring import Limits
from tests import tiny

QUICK = {"speed": False, "dtype": "float32"}


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_a_model_ships_beside_itself_and_probes_that_it_fails_say_nothing():
    model = tiny.save(tiny.build("llama", max_position_embeddings=256), "model", chat=True)
    result = surgery.eval(model, baseline=model, seq_len=32, **QUICK)
    assert (result.context, result.worst_kl, result.baseline.chat.ended) == (256, 0, 0)
    assert result.verdict.decision == "borderline" and "unchecked" in result.verdict.reasons[0]
    assert (
        surgery.eval(model, baseline=model, seq_len=32, **QUICK | {"chat": False}).verdict.decision == "ship"
    )
    assert set(result.kl_by_kind) == {"prose", "technical", "code", "chat", "long context"}
    assert "facts" in result.recall_kept[-1].says_nothing
    assert any("say nothing" in reason for reason in result.verdict.reasons)
    assert result.model.cache_bytes == 256 * result.model.cache_bytes_per_token
    eight, four = result.rivals
    assert (eight.cache_share, four.cache_share) == (1 / 2, 18 / 64) and 0 < eight.worst_kl < four.worst_kl


def test_a_window_that_is_perfect_on_short_text_fails_on_the_long_context():
    source = tiny.save(tiny.build("mistral", sliding_window=None), "source")
    cut = tiny.save(tiny.build("mistral", sliding_window=16), "cut")
    result = surgery.eval(cut, baseline=source, seq_len=16, max_kl=0.01, **QUICK)
    assert result.kl < 1e-6 and result.verdict.decision == "do not ship"
    assert "long context of 64 tokens" in result.verdict.reasons[0]
    assert (result.cache_share, 4 * result.model.cache_bytes) == (0.25, result.baseline.cache_bytes)
    assert surgery.eval(cut, baseline=source, context=16, **QUICK).verdict.decision == "ship"


def test_limits_set_the_exit_code_the_baseline_the_card_and_the_warning_of_a_push(llama, out):
    surgery.convert(llama, groups=1, output=out)
    assert "no verdict" in surgery.push(out, "me/model", dry_run=True).warnings[0]
    assert invoke("eval", out, "--baseline", llama, "--quick").exit_code == 0

    failed = invoke("eval", out, "--max-kl", 0.001, "--quick")
    assert failed.exit_code == 3 and failed.stdout.startswith("Verdict at 64 tokens: do not ship")
    card = (out / "README.md").read_text("utf-8")
    assert card.index("Verdict: do not ship") < card.index("|")
    assert "do not ship" in surgery.push(out, "me/model", dry_run=True).warnings[0]

    passed = invoke("eval", out, "--max-kl", 100, "--quick", "--json")
    printed = json.loads(passed.stdout)
    assert (passed.exit_code, next(iter(printed)), printed["baseline"]["name"]) == (0, "verdict", str(llama))
    assert not surgery.push(out, "me/model", dry_run=True).warnings
    with pytest.raises(SurgeryError, match="records no source"):
        surgery.eval(llama, min_recall="90%")


def test_each_data_is_a_kind_of_its_own(llama, out, text):
    Path("digits.txt").write_text("3141592653 " * 200)
    surgery.convert(llama, groups=1, output=out)
    options = {"baseline": llama, "seq_len": 32, "rivals": False, **QUICK}
    both = surgery.eval(out, data=[text, "digits.txt"], windows=4, **options)
    for data in (text, Path("digits.txt")):
        assert both.kl_by_kind[data.name] == pytest.approx(
            surgery.eval(out, data=data, windows=2, **options).kl
        )
    assert all(kl.low < kl.value < kl.high for kl in both.kl_intervals.values())
    short = surgery.eval(out, data=text, recall=False, **options)
    assert (short.context, list(short.kl_by_kind)) == (64, ["text.txt", "long context"])


def test_a_baselines_results_are_reused_until_its_weights_change(out, monkeypatch):
    source = tiny.save(tiny.build("llama"), "source", chat=True)
    surgery.convert(source, groups=1, output=out)
    first, passes = surgery.eval(out, baseline=source, **QUICK), []
    monkeypatch.setattr(evaluator, "head_inputs", lambda m, t: passes.append(m.config) or head_inputs(m, t))
    assert surgery.eval(out, baseline=source, **QUICK) == first
    assert {config.num_key_value_heads for config in passes} == {1}
    tiny.edit_tensors(source, lambda old: {name: 1.1 * tensor for name, tensor in old.items()})
    assert surgery.eval(out, baseline=source, **QUICK).baseline.perplexity != first.baseline.perplexity


@pytest.fixture(scope="module")
def clean():
    model = Measurements("model", 1.0, 1, 1, 0, chat=Chat(16, 1, 0))
    blank = Evaluation(model, "text", 32, 1, "float32", baseline=model, kl=0.0)
    return replace(blank, context=4096, cache_share=0.5, kl_intervals={"code": Interval(0.04, 0.03, 0.048)})


def recalling(*share):
    return {"recall_kept": [RecallKept(4096, "facts", Interval(*share), None, [])]}


def looping(*more):
    return {"reply_changes": {"chat": {"looped": Interval(*more), "ended": Interval(0, 0, 0)}}}


@pytest.mark.parametrize(
    ("changes", "limits", "decision", "reason"),
    [
        ({}, {}, "ship", "under the limit"),
        ({}, {"max_kl": 0.045}, "borderline", "0.040 on code"),
        ({}, {"max_kl": 0.035}, "do not ship", "0.040 on code"),
        ({"kl_intervals": {"code": Interval(0.06, 0.04, 0.08)}}, {}, "borderline", "error bars"),
        (recalling(0.5, 0.3, 0.7), {}, "do not ship", "recall over the long context of 4,096 tokens is 50%"),
        (recalling(0.9, 0.8, 1.0), {}, "borderline", "recall"),
        (recalling(0.7, 0.5, 0.9), {"min_recall": "75%"}, "do not ship", "recall"),
        (recalling(0.7, 0.5, 0.9), {"min_recall": 0.4}, "ship", "recall"),
        (looping(0.3, 0.1, 0.5), {}, "do not ship", "30% of its chat replies loop"),
        (looping(0.2, -0.1, 0.5), {}, "borderline", "loop"),
    ],
)
def test_the_gravest_finding_decides_and_comes_first(clean, changes, limits, decision, reason):
    verdict = judged(replace(clean, **changes), Limits.build(limits)).verdict
    assert verdict.decision == decision and reason in verdict.reasons[0]


@pytest.mark.parametrize(
    ("share", "kl", "named"), [(0.28, 0.03, True), (0.28, 0.06, False), (0.6, 0.01, False)]
)
def test_a_rival_that_is_smaller_and_better_is_named(clean, share, kl, named):
    result = judged(replace(clean, rivals=[Rival("baseline", 4, 0, share, kl, {}, None)]), Limits.build({}))
    assert any("4-bit cache" in reason for reason in result.verdict.reasons) == named


def test_error_bars_have_the_width_that_theory_gives_and_use_the_pairing():
    theirs = torch.randn(400, generator=torch.Generator().manual_seed(0))
    found = change(theirs, torch.zeros(400))
    assert found.high - found.low == pytest.approx(2 * 2.34 * theirs.std().item() / 20, rel=0.01)
    assert vars(change(theirs + 1, theirs)) == pytest.approx({"value": 1, "low": 1, "high": 1})


def test_dry_runs_and_refusals_read_no_weights_and_write_nothing(gpt2, out):
    surgery.convert(gpt2, groups=1, output=out)
    for folder in (gpt2, out):
        (folder / "model.safetensors").write_bytes(b"damaged")
    before = set(Path().iterdir())
    whole, quick = (
        surgery.eval(out, baseline=gpt2, quick=q, dry_run=True, output="r") for q in (False, True)
    )
    assert whole.tokens > 2 * quick.tokens > 0 < whole.estimate.seconds
    assert "Would evaluate" in invoke("eval", out, "--dry-run").stdout
    assert "Would write" in invoke("export", out, "--dry-run").stdout
    with pytest.raises(SurgeryError, match="fewer than --context 1024"):
        surgery.eval(out, context="1k")
    assert set(Path().iterdir()) == before


def test_a_log_gets_progress_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr("surgery.common.progress.LOG_EVERY_SECONDS", 0)
    assert list(track([1, 3], "Working", float)) == [1, 3]
    assert capsys.readouterr().err.splitlines() == ["Working...", "Working: 25%, 0 s left"]


def test_no_passage_of_the_scored_texts_is_in_those_to_calibrate_on():
    def passages(use):
        words = " ".join(text for texts in shipped_texts(use).values() for text in texts).split()
        return set(zip(*(words[start:] for start in range(12)), strict=False))

    assert not passages("evaluation") & passages("calibration")


def test_three_more_loops_among_eight_replies_may_be_chance_and_among_twice_as_many_six_are_not():
    ours, theirs = torch.tensor([1.0] * 3 + [0.0] * 5), torch.zeros(8)
    few, more = share_change(ours, theirs), share_change(ours.repeat(2), theirs.repeat(2))
    assert few.value == more.value == 3 / 8
    assert few.low < 0 < more.low < more.value < more.high < few.high
