from pathlib import Path

import pytest
import torch
from datasets import Dataset
from torch.nn import functional as F
from transformers import AutoTokenizer

import surgery
from surgery import SurgeryError
from surgery.evaluation.subject import head_inputs
from tests import tiny

EXACT = {"dtype": "float32", "device": "cpu", "seq_len": 32, "windows": 5}


@pytest.mark.parametrize(
    "batch_size",
    [
        pytest.param(1, marks=pytest.mark.families("llama")),
        pytest.param(3, marks=pytest.mark.families("gpt2", "gemma2", "cohere", "phi")),
    ],
)
def test_figures_equal_those_from_whole_logits(source, out, text, batch_size, monkeypatch):
    monkeypatch.setattr("surgery.inference.quality.LOGITS_PER_CHUNK", 7 * len(tiny.VOCABULARY))
    surgery.convert(source, groups=2, output=out)
    result = surgery.eval(out, baseline=source, data=text, batch_size=batch_size, **EXACT)

    ids = AutoTokenizer.from_pretrained(source)(text.read_text("utf-8"), add_special_tokens=False).input_ids
    windows = torch.tensor(ids[:160]).view(5, 32)
    ours, theirs = (tiny.load(f)(windows).logits[:, :-1].flatten(0, 1).log_softmax(-1) for f in (out, source))
    for measured, logits in ((result.model, ours), (result.baseline, theirs)):
        expected = F.cross_entropy(logits, windows[:, 1:].flatten()).exp().item()
        assert measured.perplexity == pytest.approx(expected, rel=1e-4)
        assert measured.prefill_tokens_per_second > 0 < measured.decode_tokens_per_second
    assert result.kl == pytest.approx(
        F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    assert result.top1_agreement == pytest.approx(
        (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    )
    assert result.baseline.cache_bytes_per_token == 2 * result.model.cache_bytes_per_token


def test_the_cache_is_measured_in_the_dtype_of_the_run(llama, text):
    result = surgery.eval(llama, data=text, dtype="bfloat16", windows=1, speed=False)
    assert result.model.cache_bytes_per_token == tiny.LAYERS * 2 * tiny.HEADS * tiny.HEAD_DIM * 2


def test_defaults_need_no_data_and_fit_the_models_positions(gpt2):
    result = surgery.eval(gpt2, prompt="a" * 100)
    assert (result.seq_len, result.windows, result.data) == (tiny.POSITIONS, 6, "the built-in texts")
    assert result.model.sample


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 65}, "has 64 positions"),
        ({"windows": 1000}, r"has [\d,]+ tokens, and 64,000 are needed"),
        ({"data": "missing.txt"}, "There is no file missing.txt"),
        ({"device": "abacus"}, "--device abacus cannot be used"),
        ({"windows": 0}, "windows: Input should be greater than 0"),
    ],
)
def test_bad_options_are_refused(llama, text, options, message):
    with pytest.raises(SurgeryError, match=message):
        surgery.eval(llama, **{"data": text} | options)


def test_a_baseline_with_another_vocabulary_is_refused(llama, tmp_path):
    with pytest.raises(SurgeryError, match="different vocabularies"):
        surgery.eval(llama, baseline=tiny.with_another_tokenizer(tmp_path / "other"))


def test_a_missing_tokenizer_is_named(llama):
    (llama / "tokenizer.json").unlink()
    with pytest.raises(SurgeryError, match="has no tokenizer"):
        surgery.eval(llama)


def test_nan_fails_loudly(llama, text):
    tiny.edit_tensors(llama, lambda old: old | {"model.norm.weight": old["model.norm.weight"] * torch.nan})
    with pytest.raises(SurgeryError, match="non-finite"):
        surgery.eval(llama, data=text, speed=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_is_used_and_agrees_with_the_cpu(source, out, text):
    surgery.convert(source, groups=2, output=out)
    cpu, gpu = (
        surgery.eval(out, baseline=source, data=text, **EXACT | {"device": d}) for d in ("cpu", "auto")
    )
    assert gpu.device == "cuda"
    assert gpu.kl == pytest.approx(cpu.kl, rel=1e-2)


def test_a_damaged_cache_file_is_made_again(llama):
    first = surgery.eval(llama, baseline=llama, quick=True)
    for path in Path("cache").rglob("*.safetensors"):
        tiny.zero_the_end(path)
    assert surgery.eval(llama, baseline=llama, quick=True).kl_by_kind == first.kl_by_kind


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_a_model_that_builds_whole_masks_is_read_in_chunks_with_the_same_result(family, monkeypatch):
    model, lengths = tiny.build(family, sliding_window=8), []
    whole = head_inputs(model, tiny.tokens())
    monkeypatch.setattr("surgery.inference.decoding.CHUNK_TOKENS", 6)
    model.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    torch.testing.assert_close(head_inputs(model, tiny.tokens()), whole, atol=1e-4, rtol=1e-4)
    assert lengths == [6, 6, 6, 2]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_case_of_a_column_does_not_matter(llama, suffix):
    found = []
    for names in ("prompt", "completion"), ("Prompt", "completion"), ("PROMPT", "Completion"):
        rows = Dataset.from_list(
            [dict(zip(names, (f"what is {n}? ", str(n * n)), strict=True)) for n in range(40)]
        )
        getattr(rows, f"to_{suffix.removesuffix('l')}")(f"rows.{suffix}")
        found.append(surgery.eval(llama, data=f"rows.{suffix}", windows=2, quick=True).model.perplexity)
    assert len(set(found)) == 1
