from surgery.inference.decoding import greedy
from tests import tiny


def test_a_reply_that_crosses_longropes_switch_is_what_no_cache_would_give():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
    sizes = {"original_max_position_embeddings": 8, "partial_rotary_factor": 1.0, "sliding_window": None}
    model, prompt = tiny.build("phi3", rope_parameters=rope, **sizes), tiny.tokens(1, 4)
    expected = model.generate(prompt, max_new_tokens=24, use_cache=False, eos_token_id=None)[0, 4:]
    assert greedy(model, prompt.tolist(), 24, []) == [expected.tolist()]
