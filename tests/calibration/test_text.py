from pathlib import Path

import pytest
import torch

import surgery
from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.common.runtime import Runtime
from surgery.data.marked import KINDS
from surgery.inference.decoding import advance, draw_tokens
from surgery.inference.reserved_cache import reserved_cache
from surgery.settings.convert import ConvertSettings
from surgery.text.fitting import FitText
from surgery.text.generated import with_quotes
from surgery.text.prompts import PROMPTS
from tests import tiny

FIT = {"groups": 2, "method": "fit", "dtype": "float32"}


def chosen(folder, **settings):
    return FitText(
        Source.locate(folder), ConvertSettings(**FIT | settings), Runtime.choose("cpu", "float32")
    ).whole


@pytest.mark.parametrize(
    ("characters", "settings", "message"),
    [
        (100, {}, "has 100 tokens, and 256 are needed"),
        (0, {}, "has 0 tokens"),
        (1000, {"tokens": "2k"}, "has 1,000 tokens, and 2,048 are needed"),
        (1000, {"tokens": 100, "seq_len": 64}, "less than two sequences"),
        (1000, {"seq_len": 65}, "64 positions"),
        (1000, {"tokens": "many"}, "32768, 32k or 5M"),
    ],
)
def test_a_text_or_budget_that_cannot_work_is_refused(llama, text, characters, settings, message):
    text.write_text("x" * characters)
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.convert(llama, data=text, **FIT, **settings)


def test_with_no_budget_a_short_text_is_used_whole(llama, text):
    text.write_text("x" * 640)
    assert surgery.convert(llama, data=text, **FIT).calibration.tokens == 640


@pytest.mark.families("llama")
def test_the_smallest_budget_runs(source, text):
    assert surgery.convert(source, data=text, tokens=4, seq_len=2, **FIT).calibration.held_out_tokens == 2


def test_held_out_text_follows_all_that_is_fitted_on(llama, text):
    text.write_text("".join(f"{number:07d} " for number in range(2000)))
    arranged, tokenizer = chosen(llama, data=text, tokens=4096), load_tokenizer(Source.locate(llama))
    fitted, held_out = (tokenizer.batch_decode(arranged.sequences(role)) for role in ("fit", "held_out"))
    assert (len(fitted), len(held_out)) == (60, 4)
    assert max(fitted) < min(held_out)


def test_bos_starts_every_sequence_where_the_tokenizer_adds_it(llama, text):
    assert torch.stack(chosen(llama, data=text, tokens=1024).sequences("fit")).all()
    tokenizer = load_tokenizer(Source.locate(llama))
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(llama)
    assert (torch.stack(chosen(llama, data=text, tokens=1024).sequences("fit")) == 0).sum(dim=1).tolist() == [
        1
    ] * 14


@pytest.mark.families("llama")
@pytest.mark.unlike_families
def test_with_no_data_the_fit_beats_pooling(source, text):
    surgery.convert(source, groups=2, output="mean")
    surgery.convert(source, tokens=2048, output="fit", **FIT)
    mean, fit = (surgery.eval(name, baseline=source, data=text, speed=False).kl for name in ("mean", "fit"))
    assert fit < 0.6 * mean


def test_written_text_is_reused_by_weights_seed_and_length(llama, monkeypatch):
    first = chosen(llama, tokens=512).digest
    with monkeypatch.context() as patch:
        patch.setattr("surgery.text.generated.load_model", pytest.fail)
        assert chosen(llama.rename(llama.with_name("moved")), tokens=512).digest == first
    moved = Path("moved")
    others = [chosen(moved, tokens=512, seed=1).digest, chosen(moved, tokens=1024).digest]
    tiny.edit_tensors(moved, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    assert len({first, *others, chosen(moved, tokens=512).digest}) == 4
    assert len(list(Path("cache/text").iterdir())) == 4


def test_a_damaged_cache_is_written_again_the_same(llama):
    first = chosen(llama, tokens=512).digest
    next(Path("cache/text").iterdir()).write_bytes(b"cut")
    assert chosen(llama, tokens=512).digest == first


def test_a_cache_that_cannot_be_written_only_warns(llama, capsys):
    Path("cache").touch()
    assert chosen(llama, tokens=512).tokens == 512
    assert "SURGERY_CACHE" in capsys.readouterr().err


def test_a_chat_model_writes_conversations_through_its_template(tmp_path):
    # Sequences long enough for a lead, a question and an answer, and to be given quotes.
    folder = tiny.save(tiny.build("llama", max_position_embeddings=256), tmp_path / "chat", chat=True)
    sequences = [
        b.tokens[0]
        for b in chosen(folder, tokens="16k", seq_len=256).batches
        if b.role == "fit" and b.kinds[0, 0] == KINDS.index("chat")
    ]
    samples = load_tokenizer(Source.locate(folder)).batch_decode(sequences)
    conversations = [sample for sample in samples if sample.startswith("[user]")]
    assert len(samples) / 2 < len(conversations) < len(samples)
    assert any(prompt in sample for prompt in PROMPTS for sample in conversations)
    assert all(f"{tiny.END}[assistant]" in sample for sample in conversations)


def test_some_samples_are_led_into_other_kinds_of_text(llama):
    samples = load_tokenizer(Source.locate(llama)).batch_decode(chosen(llama, tokens=1024).sequences("fit"))
    assert [index for index, sample in enumerate(samples) if "import os" in sample] == [0]
    assert "| Name |" in samples[3]


def test_quotes_repeat_earlier_spans_from_far_back():
    sequences = torch.arange(2048).view(2, 1024)
    distances = sequences - with_quotes(sequences, protected=sequences < 0, seed=0)
    assert 0.1 < (distances > 0).float().mean() < 0.3
    assert (distances >= 0).all() and (distances <= torch.arange(1024)).all()
    assert distances.max() > 512


def test_quotes_neither_overwrite_nor_repeat_a_template():
    sequences = torch.arange(4096).view(4, 1024)
    protected = sequences % 40 == 0
    quoted = with_quotes(sequences, protected, seed=0)
    assert torch.equal(quoted % 40 == 0, protected)
    assert (quoted != sequences).any()


def test_a_model_too_large_to_write_asks_for_data_before_any_work(llama, text, monkeypatch):
    monkeypatch.setattr(Runtime, "free_memory_of_all", lambda _: 1000)
    assert surgery.convert(llama, data=text, tokens=512, output="with-data", **FIT).calibration
    (llama / "model.safetensors").write_bytes(b"not to be read as weights")
    with pytest.raises(surgery.SurgeryError, match="Give --data"):
        surgery.convert(llama, **FIT)


@pytest.mark.varied_families
def test_the_reserved_cache_gives_the_full_forwards_logits(family):
    model, tokens = tiny.build(family), tiny.tokens()
    cache = reserved_cache(model.config, tokens.shape[1])
    decoded = [advance(model, token, cache)[0] for token in tokens.split(1, dim=1)]
    torch.testing.assert_close(torch.stack(decoded, dim=1), tiny.logits(model), atol=1e-4, rtol=0)


def test_tokens_are_drawn_with_the_models_probabilities():
    probabilities = torch.tensor([0.0, 0.7, 0.1, 0.2])
    drawn = draw_tokens(probabilities.log().expand(20_000, -1), torch.Generator().manual_seed(0))
    assert torch.allclose(torch.tensor(drawn).bincount() / 20_000, probabilities, atol=0.01)
