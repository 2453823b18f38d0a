import pytest
import torch

import surgery
from surgery.inference.decoding import greedy
from tests import tiny


def test_a_reply_that_crosses_longropes_switch_is_what_no_cache_would_give():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
    sizes = {"original_max_position_embeddings": 8, "partial_rotary_factor": 1.0, "sliding_window": None}
    model, prompt = tiny.build("phi3", rope_parameters=rope, **sizes), tiny.tokens(1, 4)
    expected = model.generate(prompt, max_new_tokens=24, use_cache=False, eos_token_id=None)[0, 4:]
    assert greedy(model, prompt.tolist(), 24, []) == [expected.tolist()]


@pytest.mark.parametrize("layers", [None, "0: window 6 global 1"])
def test_a_reply_that_outgrows_the_room_in_its_cache_is_what_no_cache_would_give(layers, text):
    folder = tiny.save(tiny.build("llama", max_position_embeddings=256), "source")
    folder = surgery.convert(folder, layers=layers, data=text, tokens=512).output if layers else folder
    model, prompt = tiny.load(folder), tiny.tokens(1, 9)
    (reply,) = greedy(model, prompt.tolist(), 150, [])
    assert model(torch.tensor([prompt[0].tolist() + reply[:-1]])).logits[0, 8:].argmax(1).tolist() == reply
