import json
import math

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.methods.fit.grouping import partition
from tests import anatomy, tiny

FIT = {"method": "fit", "tokens": 2048, "dtype": "float32"}


def kl(model, source, text):
    return surgery.eval(model, baseline=source, data=text, speed=False, recall=False, dtype="float32").kl


@pytest.fixture
def other_text(tmp_path):
    path = tmp_path / "other.txt"
    path.write_text(tiny.prose(seed=1), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "groups",
    [
        pytest.param(1, marks=pytest.mark.families("llama")),
        pytest.param(2, marks=pytest.mark.varied_families),
    ],
)
def test_heads_that_are_redundant_up_to_order_and_basis_lose_nothing(family, groups, text, tmp_path, out):
    model = anatomy.repeat_heads(tiny.build(family), groups)
    expected = tiny.logits(model)
    assert_close(tiny.logits(anatomy.disguise_heads(model)), expected, atol=1e-4, rtol=0)
    result = surgery.convert(tiny.save(model, tmp_path / "mha"), groups=groups, data=text, output=out, **FIT)
    assert_close(tiny.logits(out), expected, atol=1e-3, rtol=0)
    assert result.calibration.kl < 1e-6


@pytest.mark.families("llama", "gpt2")
def test_it_beats_pooling_in_the_same_architecture(source, text, other_text, tmp_path):
    surgery.convert(source, groups=2, output="mean")
    surgery.convert(source, groups=2, data=text, output="fit", **FIT)
    assert kl("fit", source, other_text) < 0.6 * kl("mean", source, other_text)
    mean, fit = (tiny.contents(tmp_path / name) for name in ("mean", "fit"))
    assert mean.keys() == fit.keys()
    assert mean["config.json"] == fit["config.json"]


@pytest.mark.families("llama", "gpt2")
@pytest.mark.unlike_families
def test_a_grouped_model_is_fitted_further(family, source, text, other_text):
    surgery.convert(source, groups=2, output="two")
    surgery.convert("two", groups=1, output="mean")
    surgery.convert("two", groups=1, data=text, output="fit", **FIT)
    share = 0.8 if family == "olmo" else 0.6  # its clip rules out a change of basis
    assert kl("fit", "two", other_text) < share * kl("mean", "two", other_text)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("cohere", {"use_qk_norm": False}),
        ("olmo", {"clip_qkv": None}),
        ("phi", {"qk_layernorm": False}),
        ("stablelm", {"qk_layernorm": False, "use_parallel_residual": False}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_configs_lose_nothing_either(family, changes, text, out):
    model = anatomy.repeat_heads(tiny.build(family, **changes), 2)
    expected = tiny.logits(model)
    surgery.convert(tiny.save(anatomy.disguise_heads(model), "mha"), groups=2, data=text, output=out, **FIT)
    assert_close(tiny.logits(out), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("clip", [1.0, 100.0])
def test_queries_keep_their_basis_wherever_the_clip_is_reached(clip, text, out):
    source = tiny.save(tiny.build("olmo", clip_qkv=clip), "olmo")
    surgery.convert(source, groups=1, data=text, tune=False, output=out, **FIT)
    before, after = (tiny.tensors(f)["model.layers.0.self_attn.q_proj.weight"] for f in (source, out))
    assert before.equal(after) == (clip == 1.0)


@pytest.mark.parametrize("family", ["qwen3", "olmo2", "cohere"])
def test_a_change_of_basis_that_a_norm_permits_is_found(family, text, out):
    model = tiny.build(family)
    for module in anatomy.attention_modules(anatomy.repeat_heads(model, 2)):
        for heads in anatomy.projections(module)[0][0][:2]:
            heads[1::2] *= -1
    surgery.convert(tiny.save(model, "mha"), groups=2, data=text, output=out, **FIT)
    assert_close(tiny.logits(out), tiny.logits(model), atol=1e-3, rtol=0)


def test_every_family_fits_in_16_bits(family, text, out):
    source = tiny.save(anatomy.repeat_heads(tiny.build(family), 2).bfloat16(), "source")
    job = FIT | {"tokens": 512, "dtype": "bfloat16"}
    assert surgery.convert(source, groups=2, data=text, output=out, **job).calibration.kl < 0.01


@pytest.mark.parametrize(
    "stored", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_stored_dtype_is_kept_whatever_it_computes_in(stored, dtype, text, tmp_path, out):
    source = tiny.save(anatomy.repeat_heads(tiny.build("llama"), 2).to(stored), tmp_path / "source")
    surgery.convert(source, groups=2, data=text, output=out, **FIT | {"dtype": dtype})
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {stored}
    assert kl(out, source, text) < 1e-3


def test_the_same_seed_gives_the_same_weights(llama, text, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        surgery.convert(llama, groups=2, data=text, seed=seed, output=name, **FIT)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.families("llama", "gpt2")
@pytest.mark.unlike_families
def test_text_of_one_repeated_token_gives_finite_weights(source, text, out):
    text.write_text("a" * 4000)
    result = surgery.convert(source, groups=2, data=text, output=out, **FIT)
    assert tiny.logits(out).isfinite().all()
    assert math.isfinite(result.calibration.kl)


@pytest.mark.parametrize("part", "qkvo")
@pytest.mark.parametrize(
    "heads",
    [pytest.param(slice(1), marks=pytest.mark.exhaustive), slice(None)],
    ids=["one head", "all heads"],
)
def test_dead_heads_give_finite_weights(part, heads, text, tmp_path, out):
    model = tiny.build("llama")
    for parts, o in anatomy.attention_views(model):
        for views in parts:
            (o.transpose(0, 1) if part == "o" else views["qkv".index(part)])[heads] = 0
    surgery.convert(tiny.save(model, tmp_path / "dead"), groups=2, data=text, output=out, **FIT)
    assert tiny.logits(out).isfinite().all()
    json.loads((out / "surgery.json").read_text(), parse_constant=pytest.fail)


def test_partition_finds_planted_groups():
    labels = torch.randperm(24, generator=torch.Generator().manual_seed(0)) % 6
    losses = (labels[:, None] != labels).double()
    assert all(len(set(labels[members].tolist())) == 1 for members in partition(losses, 6))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_fits_as_well_as_the_cpu(source, text, other_text, dtype):
    surgery.convert(source, groups=2, data=text, device="cpu", output="cpu", **FIT)
    result = surgery.convert(source, groups=2, data=text, output="gpu", **FIT | {"dtype": dtype})
    assert result.calibration.device == "cuda"
    assert kl("gpu", source, other_text) < 1.25 * kl("cpu", source, other_text)
