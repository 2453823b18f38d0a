"""Any causal model that transformers loads can be evaluated, or be a baseline."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import surgery
from surgery import SurgeryError
from tests import tiny

EXACT = {"seq_len": 32, "windows": 2, "dtype": "float32"}
OTHERS = {
    "granite": tiny.LLAMA_LIKE | {"logits_scaling": 4.0},
    "vaultgemma": tiny.LLAMA_LIKE | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 3.0},
    "falcon": {},
    "mamba": {"state_size": 4},
}


@pytest.mark.parametrize("name", OTHERS)
@torch.no_grad()
def test_perplexity_equals_the_models_own_loss(name, text, llama):
    model = tiny.randomised(
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model(name, **tiny.COMMON | OTHERS[name]), attn_implementation="eager"
        )
    )
    result = surgery.eval(tiny.save(model, name), baseline=llama, data=text, prompt="abc", **EXACT)
    tokens = torch.tensor(tiny.encoder().ids(text.read_text("utf-8"))[:64]).view(2, 32)
    assert result.model.perplexity == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-3)
    assert (result.model.cache_bytes_per_token == 0) == (result.model.state_bytes > 0) == (name == "mamba")
    assert result.verdict.decision == "do not ship"


@pytest.mark.draws
def test_an_export_scores_as_the_model_that_it_came_from_and_gets_a_verdict(gpt2, out):
    bundled = surgery.convert(gpt2, groups=1).output
    surgery.export(bundled, output=out)
    ours, stock = (
        surgery.eval(m, max_kl=100, speed=False, output=f"{i}", **EXACT) for i, m in enumerate((bundled, out))
    )
    assert stock.kl_by_kind == pytest.approx(ours.kl_by_kind, rel=1e-3)
    assert [r.worst_kl for r in stock.rivals] == pytest.approx([r.worst_kl for r in ours.rivals], rel=0.02)
    assert stock.model.cache_bytes == ours.model.cache_bytes
    assert "Verdict: ship" in (out / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "nonesuch"}, "does not know"),
        ({"model_type": "nonesuch", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_the_reason(llama, changes, message):
    tiny.edit_config(llama, **changes)
    with pytest.raises(SurgeryError, match=message):
        surgery.eval(llama)
