"""What must hold for every family in every layout."""

import math
from itertools import product

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import DynamicCache

import surgery
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.inference.decoding import advance, cache_bytes, measure_size
from surgery.settings.convert import ConvertSettings
from surgery.text.fitting import FitText
from tests import tiny
from tests.battery.cases import over

converted = over(lambda layout, settings: settings)
calibrated = over(lambda layout, settings: settings and "tokens" in settings)
pooled = over(lambda layout, settings: settings and "tokens" not in settings)

OLDEST = transformers.__version__.startswith("5.17.")


def measure_cache(model):
    size = measure_size(model)
    return size.bytes_per_token, size.state_bytes


@over()
def test_decoding_and_chunked_prefill_equal_the_full_forward(case):
    model = tiny.load(case.folder)
    full = tiny.logits(model)
    for kernel, chunk in product(tiny.kernels(case.folder), [1, 2, 5, 10]):
        model.set_attn_implementation(kernel)
        assert model.config._attn_implementation == kernel
        cache = (
            DynamicCache() if chunk == 2 and not tiny.ROWS[case.family].linear_module else None
        )  # one that was not made from the config
        for index, piece in enumerate(tiny.tokens().split(chunk, dim=1), start=1):
            last, cache = advance(model, piece, cache)
            assert_close(last, full[:, index * chunk - 1], **case.close)


@over()
def test_a_left_padded_batch_generates_what_each_row_does_alone(case):
    model, prompts, mask = tiny.load(case.folder), tiny.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    mask[1, :4] = 0
    length = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    alone = {
        beams: [
            model.generate(row, use_cache=False, num_beams=beams, **length)[0, -6:].tolist()
            for row in (prompts[:1], prompts[1:, 4:])
        ]
        for beams in (1, 3)
    }
    # The oldest transformers cuts M-RoPE's positions into chunks along the batch.
    chunks = [] if OLDEST and hasattr(model.base_model, "rope_deltas") else [{"prefill_chunk_size": 3}]
    for options in ({}, {"num_beams": 3}, {"cache_implementation": "static"}, *chunks):
        together = model.generate(prompts, attention_mask=mask, **length, **options)
        assert together[:, -6:].tolist() == alone[options.get("num_beams", 1)], options


@over()
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(case):
    if tiny.ROWS[case.family].linear_module or case.family == "qwen2_5_vl":
        pytest.skip("transformers' own code does not find this family's packed sequences from positions")
    if OLDEST and case.family == "gpt_oss" and not case.architecture.bundled:
        pytest.skip("nor this one's, in the oldest transformers")
    model, tokens, lengths = tiny.load(case.folder), tiny.tokens(), [7, 1, 2, 10]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    apart = torch.cat([model(part).logits for part in tokens.split(lengths, dim=1)], dim=1)
    assert_close(model(tokens, position_ids=positions, use_cache=False).logits, apart, atol=1e-4, rtol=1e-4)


@over()
def test_the_predicted_cache_equals_the_measured_one(case):
    architecture = case.architecture
    for dtype in ("float32", "bfloat16"):
        model = load_model(Source.locate(case.folder), Runtime.choose("cpu", dtype))
        assert measure_cache(model) == (architecture.cache_bytes(1, dtype), architecture.state_bytes(dtype))
        _, cache = advance(model, tiny.tokens(3, 5))
        assert cache_bytes(cache) == 3 * (
            architecture.cache_bytes(5, dtype) + architecture.state_bytes(dtype)
        )
        for shape, held in zip(architecture.shapes, cache.layers, strict=True):
            if shape.recurrent:
                assert not shape.convertible or held.matrices.dtype == torch.float32
            elif shape.own_masks:
                assert sum(each.tensors["keys"].shape[1] for each in held.groups) == shape.cached_heads
            else:
                assert held.keys.shape[1] == shape.cached_heads


@converted
def test_the_result_describes_the_model_that_was_written(case):
    model, result, asked = tiny.load(case.folder), case.result, case.settings
    assert tiny.load(case.source).num_parameters() - model.num_parameters() == result["parameters_saved"]
    assert measure_cache(model) == (result["after"]["cache_bytes_per_token"], result["after"]["state_bytes"])
    assert result["method"] == ("fit" if "tokens" in asked else "mean")
    assert result["after"]["kv_heads"] == asked.get(
        "groups", max(s.cached_heads for s in case.architecture.shapes)
    )
    stock = tiny.ROWS[case.family].native_groups and not asked.keys() & {
        "latent_dim",
        "linear_layers",
        "window",
        "layers",
    }
    assert result["trust_remote_code"] == (not stock)


@calibrated
@torch.no_grad()
def test_the_reported_quality_is_the_written_models(case):
    reported, settings = case.result["calibration"], ConvertSettings.build(case.settings)
    held_out = torch.stack(
        FitText(Source.locate(case.source), settings, Runtime.choose("cpu")).whole.sequences("held_out")
    )
    ours, theirs = (tiny.load(f)(held_out).logits[:, :-1].log_softmax(-1) for f in (case.folder, case.source))
    assert reported["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=1e-3)
    for key, predicted in (("perplexity", ours), ("source_perplexity", theirs)):
        loss = torch.nn.functional.nll_loss(predicted.mT, held_out[:, 1:])
        assert reported[key] == pytest.approx(math.exp(loss), rel=1e-4)


@pooled
def test_inspect_predicts_what_pooling_saves(case):
    options = surgery.inspect(case.source, context=5, batch_size=3).options
    predicted, model = next(o for o in options if o.groups == case.settings["groups"]), tiny.load(case.folder)
    assert measure_cache(model) == (
        predicted.cache_bytes_per_token,
        state := case.architecture.state_bytes("float32"),
    )
    assert cache_bytes(advance(model, tiny.tokens(3, 5))[1]) == predicted.cache_bytes + 3 * state
    assert predicted.parameters_saved == case.result["parameters_saved"]


@pooled
def test_pooling_copies_every_tensor_outside_attention_bit_for_bit(case):
    attention = f".{tiny.ROWS[case.family].attention}."
    before, after = (
        {name: tensor for name, tensor in tiny.tensors(folder).items() if attention not in name}
        for folder in (case.source, case.folder)
    )
    assert_close(after, before, atol=0, rtol=0)
