"""Small models from the Hub."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import surgery

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize(
    ("model", "groups", "ratio"),
    [(GPT2, 4, 3), ("EleutherAI/pythia-160m", 2, 6), ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 3)],
)
def test_transformers_alone_gives_the_perplexity_that_eval_reports(model, groups, ratio, text, out):
    conversion = surgery.convert(model, groups=groups, output=out)
    result = surgery.eval(
        out, baseline=model, data=text, seq_len=128, windows=1, dtype="float32", speed=False
    )
    assert result.baseline.cache_bytes_per_token == ratio * result.model.cache_bytes_per_token

    trust = {"trust_remote_code": conversion.trust_remote_code}
    tokenizer, original = AutoTokenizer.from_pretrained(out, **trust), AutoTokenizer.from_pretrained(model)
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (
        original.eos_token_id,
        original.chat_template,
    )
    ids = original(text.read_text("utf-8")[:2000], return_tensors="pt").input_ids[:, :128]
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, **trust)(ids, labels=ids).loss
    assert loss.exp().item() == pytest.approx(result.model.perplexity, rel=0.005)


def test_a_short_fit_with_no_data_keeps_far_more_than_pooling():
    kl = {}
    for method in ("mean", "fit"):
        surgery.convert(GPT2, groups=4, method=method, tokens="12k", output=method)
        kl[method] = surgery.eval(method, baseline=GPT2, windows=2, speed=False).kl
    assert kl["fit"] < kl["mean"] / 4
