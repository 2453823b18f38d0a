"""The default text, on a model with room for long sequences."""

import math
import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.calibration import tuning
from surgery.calibration.held_out import spares_every_kind
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.marked import KINDS, Positions, prediction_weights
from surgery.settings.convert import ConvertSettings
from surgery.text import generated as generated_text
from surgery.text.fitting import FitText
from surgery.text.forced_tokens import ForcedTokens
from surgery.text.generated import Generation
from surgery.text.habits import Habits
from surgery.text.sources import encoder_of
from surgery.text.spec import TextSpec
from surgery.training.loop import Loop
from tests import tiny

FIT = {"groups": 2, "method": "fit", "dtype": "float32", "tokens": "8k", "seq_len": 256}


@pytest.fixture
def roomy():
    return tiny.save(tiny.build("llama", max_position_embeddings=8192), "roomy", chat=True)


def chosen(folder, **settings):
    return FitText(
        Source.locate(folder), ConvertSettings.build(FIT | settings), Runtime.choose("cpu", "float32")
    ).whole


def test_it_covers_the_context_and_holds_out_every_kind(roomy):
    text = chosen(roomy, tokens="16k")
    assert (text.tokens, text.span, max(map(len, text.sequences("fit")))) == (16_384, 8192, 4096)
    held = torch.cat([text.batches[index].kinds[0] for index in text.indices("held_out")])
    assert {KINDS[each] for each in held[held >= 0].tolist()} == {
        "chat",
        "prose",
        "technical",
        "code",
        "long context",
        "recall",
    }
    long = text.batches[0]
    answers = long.kinds[0] == KINDS.index("recall")
    assert (long.weights[0].roll(1)[answers] == 8).all() and long.positions.ids[answers].min() > 6000
    assert chosen(roomy, tokens="16k", context=1024).span == 1024
    held_long = text.batches[text.indices("held_out")[0]].positions
    assert (held_long.length, held_long.span) == (1024, 8192)


def test_a_chat_model_fills_every_other_document_with_plain_articles(roomy):
    text = chosen(roomy, tokens="32k", context=1024)
    asking = [batch for batch in text.batches if batch.role == "fit" and (batch.kinds < 0).any()]
    written = [batch for batch in asking if batch.kinds[0, 0] == KINDS.index("generated")]
    assert len(written) == pytest.approx(len(asking) / 2, abs=1)
    decoded = "".join(tiny.encoder().tokenizer.decode(batch.tokens[0]) for batch in written)
    assert "The Battle of" in decoded


@pytest.mark.usefixtures("on_cpu")
def test_distilling_reads_text_that_the_fit_has_not_with_the_sources_states_on_it(roomy, out, monkeypatch):
    steps = []
    monkeypatch.setattr(
        tuning.Tuner, "_differentiate", lambda _, batch, hidden, wanted, share: steps.append((batch, wanted))
    )
    monkeypatch.setattr(tuning._Descent, "step", lambda *_: None)
    surgery.convert(roomy, output=out, **FIT)
    text, source = chosen(roomy), tiny.load(roomy).model
    seen = {tuple(row[-32:].tolist()) for role in ("fit", "held_out") for row in text.sequences(role)}
    assert sum(batch.tokens.numel() for batch, _ in steps) == text.tokens // 2
    assert any(batch.gaps and (batch.kinds == KINDS.index("recall")).any() for batch, _ in steps)
    for batch, wanted in steps:
        assert tuple(batch.tokens[0, -32:].tolist()) not in seen
        inputs = {"position_ids": batch.positions.ids[None], "attention_mask": torch.ones_like(batch.tokens)}
        assert_close(
            source.norm(wanted), source(batch.tokens, **inputs).last_hidden_state, atol=1e-4, rtol=1e-4
        )


def test_no_text_is_generated_for_a_distillation_that_will_not_run(roomy):
    settings = ConvertSettings.build(FIT | {"tune": False})
    assert FitText(Source.locate(roomy), settings, Runtime.choose("cpu", "float32")).unseen is None


def test_data_is_mixed_with_it_unless_the_user_says_otherwise(roomy):
    Path("a.txt").write_text("a" * 40_000)
    for share, expected in ((None, 0.75), ("50%", 0.5), (0, 1)):
        text = chosen(roomy, data="a.txt", tokens="16k", default_text=share)
        rows = text.sequences("fit") + text.sequences("held_out")
        assert sum(
            len(row) for row in rows if (row == tiny.VOCABULARY["a"]).all()
        ) / text.tokens == pytest.approx(expected, abs=0.02)


def test_a_plan_skips_positions_only_where_its_documents_fall_short_of_the_context(roomy):
    plan = {"layers": "0: window 64; 1: heads 1"}
    short, whole = (chosen(roomy, groups=None, context=context, **plan) for context in (8192, 2048))
    assert (short.span, whole.span) == (8192, 2048)
    assert not any(batch.gaps for batch in whole.batches)


@torch.no_grad()
def test_the_reported_figures_are_the_written_models_at_the_skipped_positions(roomy, out, monkeypatch):
    monkeypatch.setattr("surgery.calibration.held_out.HeldOutScores.improves_on", lambda *_: True)
    reported, text, gaps = surgery.convert(roomy, output=out, **FIT).calibration, chosen(roomy), []
    held_out = [text.batches[index] for index in text.indices("held_out")]
    for batch in held_out:
        inputs = {"position_ids": batch.positions.ids[None], "attention_mask": torch.ones_like(batch.tokens)}
        ours, theirs = (
            tiny.load(f)(batch.tokens, **inputs).logits[0, :-1].log_softmax(-1) for f in (out, roomy)
        )
        gaps.append((theirs.exp() * (theirs - ours)).sum(-1))
    assert held_out[0].gaps and reported.facts > 0 and reported.tuning.kept
    assert reported.kl == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-3)
    is_code = torch.cat([batch.kinds[0, 1:] for batch in held_out]) == KINDS.index("code")
    assert reported.kl_by_kind["code"] == pytest.approx(torch.cat(gaps)[is_code].mean().item(), rel=1e-3)


def test_a_step_that_helps_the_mean_and_ruins_one_kind_is_not_spared():
    before = {"prose": 0.2, "code": 0.1}
    assert spares_every_kind(before, {"prose": 0.1, "code": 0.105}, 1.1)
    assert not spares_every_kind(before, {"prose": 0.01, "code": 0.15}, 1.1)


def test_only_a_run_last_seen_far_back_counts_more():
    tokens = torch.arange(1000)[None]
    tokens[0, 600:605], tokens[0, 700:705] = tokens[0, 100:105], tokens[0, 650:655]
    assert (prediction_weights(tokens)[0] > 1).nonzero().flatten().tolist() == [601, 602, 603]


def test_the_last_positions_keep_their_ids():
    positions = Positions(10, ((3, 100), (8, 1000)))
    assert_close(positions.last(4).ids, positions.ids[-4:])
    assert_close(positions.first(5).ids, positions.ids[:5])


def test_a_few_last_samples_join_a_batch(roomy):
    work = Generation.of(Source.locate(roomy), TextSpec(36 * 1024, 1024, 1024, 0), Runtime.choose("cpu"))
    assert (work.samples, work.batch) == (144, 144)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_next"])
def test_sharing_the_chat_opening_runs_fewer_tokens_for_the_same_text(family, monkeypatch):
    source = Source.locate(tiny.save(tiny.build(family), "chatty", chat=True))
    model, forced = tiny.load(source.folder), ForcedTokens.read(source, encoder_of(source))
    fed, written = [], []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    for opening in (lambda samples: (torch.arange(len(samples)),) * 2, generated_text._distinct_openings):
        fed.clear()
        monkeypatch.setattr(generated_text, "_distinct_openings", opening)
        written.append(
            generated_text._write_samples(model, forced, Generation(16, 48, 1, 8, 0, 0), 0, math.inf)[0]
        )
    assert_close(*written)
    assert sum(fed) < 16 * 47


def test_more_time_buys_more_tokens(roomy, monkeypatch):
    monkeypatch.setattr(Runtime, "flops_a_second", lambda _: 1e9)
    for minutes in (3, 30):
        estimate = surgery.convert(
            roomy, groups=2, method="fit", max_time=f"{minutes}m", dry_run=True
        ).estimate
        assert estimate.seconds == pytest.approx(60 * minutes, rel=0.25)


def test_max_time_also_shortens_the_search_and_says_when_it_cannot_be_met(roomy, monkeypatch, capsys):
    monkeypatch.setattr(Runtime, "flops_a_second", lambda _: 1e9)
    asked = {"window_layers": "50%", "context": 4096, "dry_run": True}
    whole = surgery.convert(roomy, **asked).estimate.seconds
    assert surgery.convert(roomy, max_time=0.7 * whole, **asked).estimate.seconds <= 0.7 * whole
    assert "over --max-time" not in capsys.readouterr().err
    assert surgery.convert(roomy, max_time=0.01 * whole, **asked).estimate.seconds > 0.01 * whole
    assert "over --max-time" in capsys.readouterr().err


def test_a_fit_is_written_undistilled_once_max_time_has_passed(roomy, out):
    result = surgery.convert(roomy, groups=2, method="fit", tokens="1k", max_time=1e-3, output=out)
    assert result.calibration.tuning is None and result.calibration.kl > 0


def test_distillation_reads_it_and_skips_positions_up_to_the_context(roomy, monkeypatch):
    surgery.convert(roomy, groups=2, output="pooled")
    batches, accumulate = [], Loop._accumulate
    monkeypatch.setattr(
        Loop, "_accumulate", lambda loop, batch, step: batches.append(batch) or accumulate(loop, batch, step)
    )
    training = surgery.uptrain("pooled", tokens="4k", seq_len=256, context=4096, dtype="float32").training
    assert training.after.kl < training.before.kl
    assert 2048 < max(batch.positions.max() for batch in batches) < 4096
    assert any(" the " in tiny.encoder().tokenizer.decode(batch.tokens[0]) for batch in batches)


def test_a_documents_habits_are_the_same_throughout_it_and_differ_from_anothers():
    encoder = tiny.encoder()
    sentence = encoder.ids('The keeper, and the keeper\'s dog, said "well-met". Nobody was waiting.')
    habits = [Habits(encoder, sentence, random.Random(seed)) for seed in range(8)]
    assert all(each.applied(sentence) == each.applied(sentence) for each in habits)
    assert len({tuple(each.applied(sentence)) for each in habits}) >= 7
