"""A multimodal model converts in place, and a native hybrid's linear layers are left alone."""

import json

import pytest
import torch
from torch.testing import assert_close

import surgery
from tests import tiny
from tests.battery.cases import FIT

WRAPPERS = [name for name, row in tiny.ROWS.items() if row.wrapper]
HYBRIDS = [name for name, row in tiny.ROWS.items() if row.linear_module]
TOWERS = "vis", "multi_modal_projector", "connector"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def some(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.exhaustive]) for name in names]


def with_an_image(family, seed=0):
    """One image, in patches of 4 x 4."""
    generator, count = torch.Generator().manual_seed(seed), {"llava": 4, "mistral3": 2}.get(family, 1)
    pixels = torch.randn(1, 3, 8, 16 if family == "mistral3" else 8, generator=generator)
    tokens = torch.tensor([[5, tiny.IMAGE_START, *[tiny.IMAGE] * count, tiny.IMAGE_END, *range(6, 14)]])
    marks = (tokens == tiny.IMAGE).long()
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pixel_values": pixels}
    if family.startswith("qwen"):
        patches = torch.randn(4, 3 * 2 * 4 * 4, generator=generator)
        return inputs | {
            "pixel_values": patches,
            "image_grid_thw": torch.tensor([[1, 2, 2]]),
            "mm_token_type_ids": marks,
        }
    own = {
        "mistral3": {"image_sizes": torch.tensor([[8, 16]])},
        "gemma3": {"token_type_ids": marks},
        "llava": {},
    }
    return inputs | own.get(family, {"pixel_values": pixels[None]})


def parts(folder, words):
    return {
        name: tensor for name, tensor in tiny.tensors(folder).items() if any(word in name for word in words)
    }


@pytest.mark.parametrize("name", ["fit", "window", "latent"])
@pytest.mark.parametrize("family", some(WRAPPERS, "gemma3", "qwen3_5"))
@torch.no_grad()
def test_the_output_takes_an_image_and_keeps_its_towers_and_names(built, family, name):
    if name == "latent" and tiny.FOR_LATENT.get(family, {}) is None:
        with pytest.raises(surgery.SurgeryError, match="cannot have latent attention"):
            surgery.convert(built(family, "fit").source, latent_dim=12)
        return
    case = built(family, name)
    assert parts(case.source, TOWERS)
    assert_close(parts(case.folder, TOWERS), parts(case.source, TOWERS), atol=0, rtol=0)
    assert parts(case.folder, ["mlp"]).keys() == parts(case.source, ["mlp"]).keys()

    model, inputs = tiny.load(case.folder), with_an_image(family)
    assert not torch.allclose(
        model(**inputs).logits[:, 3:6], model(**with_an_image(family, 1)).logits[:, 3:6]
    )
    length = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0, "suppress_tokens": [tiny.IMAGE]}
    assert model.generate(**inputs, **length).shape[1] == inputs["input_ids"].shape[1] + 4


@pytest.mark.parametrize("method", ["mean", "fit"])
@pytest.mark.parametrize("family", some(dict.fromkeys(WRAPPERS + HYBRIDS), "qwen2_5_vl", "qwen3_next"))
@torch.no_grad()
def test_redundant_heads_give_the_sources_logits(family, method, text, tmp_path, out):
    model = tiny.build(family)
    for name, weight in model.get_decoder().named_parameters():
        if ".k_proj." in name or ".v_proj." in name:
            heads = weight.unflatten(0, (2, 2, -1))
            heads[:, 1] = heads[:, 0]
    source = tiny.save(model, tmp_path / "source")
    surgery.convert(
        source, groups=2, method=method, output=out, **FIT | {"data": text} if method == "fit" else {}
    )
    inputs = with_an_image(family) if family in WRAPPERS else tiny.inputs(False)
    assert_close(tiny.load(out)(**inputs).logits, model(**inputs).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", some(HYBRIDS, "qwen3_next"))
def test_native_linear_layers_stay_as_they_are(built, family, text, out):
    case = built(family, "fit")
    surgery.uptrain(case.folder, data=text, tokens=256, seq_len=32, output=out)
    assert parts(case.source, ["linear_attn"])
    assert_close(parts(out, ["linear_attn"]), parts(case.source, ["linear_attn"]), atol=0, rtol=0)
    for settings, message in (
        ({"window_layers": "0", "window": 4}, "linear already"),
        ({"linear_layers": "1"}, "of its own"),
    ):
        with pytest.raises(surgery.SurgeryError, match=message):
            surgery.convert(case.source, **settings)
    planned = surgery.convert(case.source, max_cache="60%", **FIT, data=text, output="planned")
    assert planned.plan.layers[0].shape == "unchanged" != planned.plan.layers[1].shape


def test_training_everything_spares_the_towers_and_the_processor(text, tmp_path, out):
    source = tiny.save(tiny.build("llava"), tmp_path / "source")
    for name in ("preprocessor_config.json", "processor_config.json"):
        (source / name).write_text('{"size":  8}')
    surgery.convert(source, groups=1, output="pooled")
    surgery.uptrain("pooled", data=text, tokens=256, seq_len=32, train="all", output=out)
    assert_close(parts(out, TOWERS), parts(source, TOWERS), atol=0, rtol=0)
    before, after = (parts(folder, ["language_model.model.layers.0.mlp.up"]) for folder in (source, out))
    assert before and not any(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert all(
        (out / name).read_bytes() == (source / name).read_bytes()
        for name in ("preprocessor_config.json", "processor_config.json")
    )
    assert "AutoModelForImageTextToText" in (out / "README.md").read_text()


def test_a_qwen_whose_text_settings_are_at_the_top(tmp_path, out):
    source = tiny.save(tiny.build("qwen2_5_vl"), tmp_path / "source")
    nested = json.loads((source / "config.json").read_text())["text_config"]
    surgery.convert(source, groups=2, output="nested")
    tiny.edit_config(source, remove=["text_config"], **nested | {"model_type": "qwen2_5_vl"})
    surgery.convert(source, groups=2, output=out)
    assert_close(tiny.logits(out), tiny.logits(tmp_path / "nested"))


@pytest.mark.parametrize(
    ("family", "draft"), [("glm4_moe", "model.layers.2."), ("qwen3_next", "mtp.layers.0.")]
)
def test_layers_for_speculative_decoding_are_left_out_and_said_to_be(family, draft, text, tmp_path, out):
    source = tiny.save(tiny.build(family), tmp_path / "source")
    tiny.edit_tensors(
        source, lambda tensors: tensors | {f"{draft}self_attn.k_proj.weight": torch.ones(32, 32)}
    )
    tiny.edit_config(source, num_nextn_predict_layers=1)
    result = surgery.convert(source, groups=2, method="fit", **FIT, output=out)
    assert not parts(out, [draft]) and "speculative decoding" in result.warnings[0]
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("block", [2, 256])
@torch.no_grad()
def test_an_image_that_fits_a_window_is_read_as_in_the_source(text, out, monkeypatch, block):
    model = tiny.build("gemma3")
    source = tiny.save(model, "source")
    surgery.convert(source, **FIT, data=text, window_layers="1", window=16, output=out)
    monkeypatch.setattr("surgery.modeling.window_kernel.BLOCK", block)
    tokens = torch.tensor([[0, 0, 5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9, 10, 11, 12, 13]])
    marks = torch.tensor([[0, 0, 0, 1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 0, 0, 0, 0]])
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "token_type_ids": marks}
    ours, theirs = (tiny.load(each)(**inputs).logits[tokens > 0] for each in (out, source))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(theirs, model(tokens, attention_mask=tokens > 0).logits[tokens > 0], atol=1e-3)
