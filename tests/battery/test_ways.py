"""Every way in which transformers runs a bundled model gives the plain pass's logits, or a ValueError."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import DynamicCache

from tests import tiny
from tests.battery.cases import FIT, over

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
TOKENS = torch.randint(1, 200, (1, 20), generator=torch.Generator().manual_seed(0))
bundled = over(lambda layout, settings: not settings or settings.keys() - {"groups", "method", *FIT})


def next_logits(model, prompt, count=1, **options):
    """[count, batch, vocabulary]. Token 0 is padding."""
    found = model.generate(
        prompt,
        attention_mask=(prompt > 0).long(),
        max_new_tokens=count,
        eos_token_id=None,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(found.logits)


def static_cache(model, case):
    expected = next_logits(model, TOKENS[:, :6], 3)
    assert_close(next_logits(model, TOKENS[:, :6], 3, cache_implementation="static"), expected, **case.close)


def embeddings(model, case):
    given = model(inputs_embeds=model.get_input_embeddings()(TOKENS)).logits
    assert_close(given, model(TOKENS).logits, **case.close)


def padding_after_a_cached_document(model, case):
    if any(shape.sliding_window and not shape.own_masks for shape in case.architecture.shapes):
        return  # transformers' own windows count padding
    if tiny.ROWS[case.family].linear_module or hasattr(model.base_model, "rope_deltas"):
        return  # and so do its own linear layers, and M-RoPE's positions
    document, long, short = TOKENS.split([10, 8, 2], dim=1)
    cache = model(document).past_key_values
    cache.batch_repeat_interleave(2)
    batch = torch.cat([document.expand(2, -1), torch.cat([long, F.pad(short, (6, 0))])], dim=1)
    together = next_logits(model, batch, 2, past_key_values=cache)
    for row, question in enumerate((long, short)):
        alone = next_logits(model, torch.cat([document, question], dim=1), 2)
        assert_close(together[:, row], alone[:, 0], **case.close)


def filled_cache(model, case):
    layers = model(TOKENS[:, :3]).past_key_values.layers
    if all(getattr(layer, "keys", None) is not None for layer in layers):
        cache = DynamicCache([(layer.keys, layer.values) for layer in layers])
        with suppress(ValueError):
            found = model(TOKENS[:, 3:4], past_key_values=cache).logits[:, -1]
            assert_close(found, model(TOKENS[:, :4]).logits[:, -1], **case.close)


def adapters(model, case):
    """As LoRA does, these change what a layer returns and leave its weight alone."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and "att" in name:
            module.register_forward_hook(lambda _, __, output: output + 0.3 * output.roll(1, dims=-1))
    cache = model(TOKENS[:, :-1]).past_key_values
    found = model(TOKENS[:, -1:], past_key_values=cache).logits[:, -1]
    assert_close(found, model(TOKENS).logits[:, -1], **case.close)


def saving_again(model, case):
    model.config.save_pretrained("again")
    was, now = (json.loads((each / "config.json").read_text()) for each in (case.folder, Path("again")))
    keys = "surgery", "auto_map", "per_layer_config"
    assert [now.get(key) for key in keys] == [was.get(key) for key in keys]


@bundled
@torch.no_grad()
def test_every_way_of_running_gives_the_plain_logits(case):
    model = tiny.load(case.folder)
    for way in (
        static_cache,
        embeddings,
        padding_after_a_cached_document,
        filled_cache,
        saving_again,
        adapters,
    ):
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None  # M-RoPE keeps the last call's
        way(model, case)


@pytest.mark.parametrize("layout", ["latent", "linear", "window"])
def test_a_paged_cache_and_reading_in_both_directions_are_refused(built, layout):
    model = tiny.load(built("llama", layout).folder)
    with pytest.raises(ValueError, match="both directions"):
        model(TOKENS, is_causal=False)
    with pytest.raises(ValueError, match="paged cache"):
        model.model.layers[int(layout == "linear")].self_attn(
            torch.zeros(1, 1, model.config.hidden_size),
            position_embeddings=model.model.rotary_emb(torch.zeros(1), torch.zeros(1, 1)),
            past_key_values=object(),
        )


@torch.no_grad()
def test_the_average_of_equal_checkpoints_is_the_same_latent_model(built):
    model = tiny.load(built("llama", "latent").folder)
    before = model(TOKENS).logits
    for buffer in (block.self_attn.rope_frequencies for block in model.model.layers):
        buffer.add_(1e-6 - 2e-6 * (buffer > 0))  # as sums of tenths leave them
    assert any(block.self_attn.rope_frequencies.max() > 0.5 for block in model.model.layers)
    assert_close(model(TOKENS).logits, before)
