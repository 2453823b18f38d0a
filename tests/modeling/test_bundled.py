import json
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import AutoTokenizer

import surgery
from surgery.inference.decoding import advance
from tests import tiny


class LargestResult(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim >= 4:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_decoding_makes_no_repeated_copy_of_a_shared_head(source, out, implementation):
    surgery.convert(source, groups=1, output=out)
    model = tiny.load(out)
    model.set_attn_implementation(implementation)
    _, cache = advance(model, tiny.tokens(1, 50))
    with LargestResult() as largest:
        advance(model, tiny.tokens(1, 1), cache)
    assert largest.elements == cache.layers[0].keys.numel() == 51 * tiny.HEAD_DIM


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_gradients_are_the_same_with_checkpointing(source, out):
    surgery.convert(source, groups=2, output=out)
    gradients = []
    for checkpointing in (False, True):
        model = tiny.load(out).requires_grad_().train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


def test_neox_without_biases_or_a_parallel_residual(tmp_path, out):
    model = tiny.build("gpt_neox", attention_bias=False, use_parallel_residual=False)
    for layer in model.gpt_neox.layers:
        heads = layer.attention.query_key_value.weight.data.unflatten(0, (tiny.HEADS, 3, -1))
        heads[1:, 1:] = heads[:1, 1:]
    surgery.convert(tiny.save(model, tmp_path / "neox"), groups=1, output=out)
    assert_close(tiny.logits(out), tiny.logits(model))


def test_a_tokenizer_that_names_no_class_keeps_its_special_tokens(gpt2, out):
    (gpt2 / "tokenizer_config.json").write_text('{"model_max_length": 64}')  # as the real GPT-2's
    surgery.convert(gpt2, groups=2, output=out)
    before, after = (AutoTokenizer.from_pretrained(folder, trust_remote_code=True) for folder in (gpt2, out))
    assert (after.bos_token, after.eos_token) == (before.bos_token, before.eos_token) == (tiny.END, tiny.END)
    assert after(" a é").input_ids == before(" a é").input_ids


def test_a_hybrid_keeps_the_tokenizer_that_its_sources_type_implied(family, out):
    tiny.hybrid(family, {0: {}}, out)
    before, after = (AutoTokenizer.from_pretrained(f, trust_remote_code=True) for f in (f"{out}-source", out))
    assert type(after) is type(before)
    assert after.special_tokens_map == before.special_tokens_map


def test_the_package_never_runs_a_checkpoints_code(gpt2, out, text):
    surgery.convert(gpt2, groups=2, output=out)
    (out / "modeling_surgery.py").write_text("open('ran', 'w')")
    surgery.eval(out, data=text, speed=False)
    surgery.convert(out, groups=1, output="again")
    assert not Path("ran").exists()
    assert "SurgeryMixin" in Path("again/modeling_surgery.py").read_text()


def test_a_later_format_is_refused(gpt2, out):
    surgery.convert(gpt2, groups=2, output=out)
    described = json.loads((out / "config.json").read_text())["surgery"]
    tiny.edit_config(out, surgery=described | {"format_version": 99})
    with pytest.raises(surgery.SurgeryError, match="Upgrade surgery"):
        surgery.inspect(out)
