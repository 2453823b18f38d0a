"""What holds only for models with linear layers. Their weights are random."""

import pytest
import torch
from torch.testing import assert_close

from surgery.inference.decoding import advance, cache_bytes
from tests import tiny
from tests.modeling.test_bundled import LargestResult

ALL_LINEAR = {0: {"mixer": "plain", "query_heads": 8}, 1: {}}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.varied_families
@torch.no_grad()
def test_padding_never_enters_the_state_wherever_it_lies(family, out):
    model, tokens = tiny.load(tiny.hybrid(family, ALL_LINEAR, out)), tiny.tokens(1, 12)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 0, 0, 1, 1, 0]])
    positions, real = (mask.cumsum(dim=1) - 1).clamp(min=0), mask.bool()
    padded = model(tokens, attention_mask=mask, position_ids=positions, use_cache=True)
    alone = model(tokens[real][None], use_cache=True)
    assert_close(padded.logits[real], alone.logits[0], **CLOSE)
    for ours, theirs in zip(padded[1].layers, alone[1].layers, strict=True):
        assert_close((ours.matrices, ours.recent), (theirs.matrices, theirs.recent), **CLOSE)


def test_with_every_layer_linear_nothing_grows_with_the_context(out):
    model = tiny.load(tiny.hybrid("llama", ALL_LINEAR, out, max_position_embeddings=4096))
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
