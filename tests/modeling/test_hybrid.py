"""Models with random linear layers, in every family."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.inference.decoding import advance, cache_bytes, measure_cache
from tests import tiny
from tests.modeling.test_bundled import LargestResult

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
PLAIN = {"mixer": "plain", "query_heads": 8}
LAYOUTS = {"first": {0: {}}, "last": {1: PLAIN}, "all": {0: PLAIN, 1: {}}}


@pytest.fixture(params=LAYOUTS)
def folder(request, family, out):
    return tiny.hybrid(family, LAYOUTS[request.param], out)


def test_decoding_and_chunked_prefill_equal_the_full_forward(folder):
    model = tiny.load(folder)
    full = tiny.logits(model)
    usual = tiny.kernels(folder)[0]
    for implementation, chunk, cache in ((usual, 1, None), (usual, 5, DynamicCache()), ("eager", 2, None)):
        model.set_attn_implementation(implementation)
        for index, piece in enumerate(tiny.tokens().split(chunk, dim=1), start=1):
            last, cache = advance(model, piece, cache)
            assert_close(last, full[:, index * chunk - 1], **CLOSE)


def test_a_left_padded_batch_generates_what_each_row_does_alone(folder):
    model = tiny.load(folder)
    prompts, mask = tiny.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    mask[1, :4] = 0
    length = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    for options in ({}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prefill_chunk_size": 3}):
        together = model.generate(prompts, attention_mask=mask, **length, **options)
        for row, prompt in enumerate([prompts[:1], prompts[1:, 4:]]):
            alone = model.generate(prompt, use_cache=False, num_beams=options.get("num_beams", 1), **length)
            assert together[row, -6:].tolist() == alone[0, -6:].tolist(), options


@torch.no_grad()
def test_padding_never_enters_the_state_wherever_it_lies(family, out):
    model, tokens = tiny.load(tiny.hybrid(family, LAYOUTS["all"], out)), tiny.tokens(1, 12)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 0, 0, 1, 1, 0]])
    positions, real = (mask.cumsum(dim=1) - 1).clamp(min=0), mask.bool()
    padded = model(tokens, attention_mask=mask, position_ids=positions, use_cache=True)
    alone = model(tokens[real][None], use_cache=True)
    assert_close(padded.logits[real], alone.logits[0], **CLOSE)
    for ours, theirs in zip(padded[1].layers, alone[1].layers, strict=True):
        assert_close((ours.matrices, ours.recent), (theirs.matrices, theirs.recent), **CLOSE)


@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(folder):
    model, tokens, lengths = tiny.load(folder), tiny.tokens(), [7, 1, 2, 10]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    apart = torch.cat([model(part).logits for part in tokens.split(lengths, dim=1)], dim=1)
    assert_close(model(tokens, position_ids=positions, use_cache=False).logits, apart, **CLOSE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_predicted_cache_and_fp32_state_equal_the_measured_ones(folder, dtype):
    source = Source.locate(folder)
    model, architecture = load_model(source, Runtime.choose("cpu", dtype)), source.architecture
    assert measure_cache(model) == (architecture.cache_bytes(1, dtype), architecture.state_bytes(dtype))
    _, cache = advance(model, tiny.tokens())
    assert {cache.layers[layer].matrices.dtype for layer in architecture.linear} == {torch.float32}


def test_with_every_layer_linear_nothing_grows_with_the_context(out):
    model = tiny.load(tiny.hybrid("llama", LAYOUTS["all"], out, max_position_embeddings=4096))
    sizes = set()
    for context in (100, 2000):
        _, cache = advance(model, tiny.tokens(1, context))
        with LargestResult() as largest:
            advance(model, tiny.tokens(1, 8), cache)
        sizes.add((cache_bytes(cache), largest.elements))
    assert len(sizes) == 1


def test_what_a_state_cannot_do_is_refused(llama, out):
    model = tiny.load(tiny.hybrid("llama", {0: {}}, out))
    with pytest.raises(ValueError, match=r"stateful|cropped"):
        model.generate(tiny.tokens(1), assistant_model=tiny.load(llama), max_new_tokens=4)
    with pytest.raises(ValueError, match=r"only a \[batch, tokens\]"):
        model(tiny.tokens(), attention_mask=torch.ones(2, 1, 20, 20))
