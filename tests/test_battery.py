"""What must hold for every family."""

import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.checkpoint.source import Source
from surgery.conversion.planning import plan_conversion
from surgery.conversion.stage import convert_checkpoint
from surgery.inference.decoding import advance, cache_bytes, measure_cache
from surgery.modeling.families import FAMILIES
from surgery.settings.recipe import Recipe
from tests import anatomy, tiny

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(params=[1, 2])
def converted(request, source, out):
    surgery.convert(source, groups=request.param, output=out)
    return out


def test_a_conversion_that_removes_nothing_keeps_the_logits(source, out):
    recipe = Recipe.build({"model": source, "output": out, "stages": [{"convert": {"groups": 1}}]})
    plan = plan_conversion(recipe, overwrite=False)
    convert_checkpoint(replace(plan, converted=plan.source.architecture.grouped(tiny.HEADS)))
    assert_close(tiny.logits(out), tiny.logits(source), **CLOSE)


@pytest.mark.parametrize("method", ["mean", "first"])
@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_heads_convert_back_without_loss(family, method, groups, tmp_path, out):
    expanded = anatomy.repeat_heads(tiny.build(family), groups)
    surgery.convert(tiny.save(expanded, tmp_path / "mha"), groups=groups, method=method, output=out)
    assert_close(tiny.logits(out), tiny.logits(expanded), **CLOSE)


def test_mean_equals_averaging_the_heads_in_place(family, source, out):
    averaged = tiny.build(family)
    for heads in anatomy.kv_views(averaged):
        for first, second in zip(heads[0::2], heads[1::2], strict=True):
            second.copy_(first.add_(second).div_(2))
    surgery.convert(source, groups=2, output=out)
    assert_close(tiny.logits(out), tiny.logits(averaged), **CLOSE)


def test_a_grouped_model_reduces_further(source, tmp_path):
    surgery.convert(source, groups=2, output="two")
    surgery.convert("two", groups=1, output="in-steps")
    surgery.convert(source, groups=1, output="at-once")
    assert_close(tiny.logits(tmp_path / "in-steps"), tiny.logits(tmp_path / "at-once"), **CLOSE)


FRESH_PROCESS = """
import sys, torch
sys.modules["surgery"] = None
from transformers import AutoModelForCausalLM
for folder, bundled, tokens, expected in torch.load("cases.pt"):
    kernel = {"attn_implementation": "eager"} if "gemma2" in folder else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=bundled, output_loading_info=True, **kernel
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    torch.testing.assert_close(model(tokens).logits, expected)
    if bundled:
        model.save_pretrained(folder + "-saved")
        again = AutoModelForCausalLM.from_pretrained(folder + "-saved", trust_remote_code=True, **kernel)
        torch.testing.assert_close(again(tokens).logits, expected)
        try:
            AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
        except ValueError:
            continue
        raise SystemExit(folder + " loaded as a stock model")
"""


def test_outputs_load_in_a_fresh_process_without_this_package(tmp_path, text):
    cases = []
    for name in tiny.DECODERS:
        result = surgery.convert(tiny.save(tiny.build(name), tmp_path / name), groups=2)
        assert result.trust_remote_code == (not FAMILIES[name].native_groups)
        expected = tiny.logits(tmp_path / result.output)
        cases.append((result.output, result.trust_remote_code, tiny.tokens(), expected))
        hybrid = surgery.convert(name, linear_layers="0", data=text, tokens=256, tune=False).output
        cases.append((hybrid, True, tiny.tokens(), tiny.logits(tmp_path / hybrid)))
    torch.save(cases, "cases.pt")
    finished = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_decoding_and_chunked_prefill_equal_the_full_forward(converted):
    model = tiny.load(converted)
    full = tiny.logits(model)
    for implementation, chunk in product(tiny.kernels(converted), [1, 5]):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        cache = None
        for index, piece in enumerate(tiny.tokens().split(chunk, dim=1), start=1):
            last, cache = advance(model, piece, cache)
            assert_close(last, full[:, index * chunk - 1], **CLOSE)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_a_left_padded_batch_generates_what_each_row_does_alone(converted, options):
    model = tiny.load(converted)
    prompts, mask = tiny.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    prompts[1, :4] = mask[1, :4] = 0
    length = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    together = model.generate(prompts, attention_mask=mask, **length, **options)
    for row, prompt in enumerate([prompts[:1], prompts[1:, 4:]]):
        alone = model.generate(prompt, use_cache=False, num_beams=options.get("num_beams", 1), **length)
        assert together[row, -6:].tolist() == alone[0, -6:].tolist()


def test_the_predicted_cache_and_parameters_equal_the_measured_ones(source, converted):
    groups = Source.locate(converted).architecture.kv_heads
    predicted = next(
        o for o in surgery.inspect(source, context=5, batch_size=3).options if o.groups == groups
    )
    model = tiny.load(converted)
    assert measure_cache(model) == (predicted.cache_bytes_per_token, 0)
    _, cache = advance(model, tiny.tokens(3, 5))
    assert cache_bytes(cache) == predicted.cache_bytes
    assert {layer.keys.shape[1] for layer in cache.layers} == {groups}
    assert tiny.load(source).num_parameters() - model.num_parameters() == predicted.parameters_saved


def test_every_tensor_outside_attention_is_copied_bit_for_bit(family, source, converted):
    attention = f".{FAMILIES[family].attention}."
    before, after = (
        {name: tensor for name, tensor in tiny.tensors(folder).items() if attention not in name}
        for folder in (source, converted)
    )
    assert_close(after, before, atol=0, rtol=0)
