import pytest
import torch
from torch.testing import assert_close

import surgery
from tests import tiny

KEYS = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mean_is_taken_in_fp32_and_rounded_once(dtype, tmp_path, out):
    model = tiny.build("llama").to(dtype)
    model.get_submodule(KEYS).weight.data[:, 0] = 60_000  # four of these overflow fp16
    source = tiny.save(model, tmp_path / "source")
    surgery.convert(source, groups=1, output=out)
    heads = tiny.tensors(source)[f"{KEYS}.weight"].unflatten(0, (tiny.HEADS, -1))
    assert_close(tiny.tensors(out)[f"{KEYS}.weight"], heads.double().mean(dim=0).to(dtype), atol=0, rtol=0)


def test_first_keeps_each_groups_first_head(llama, out):
    surgery.convert(llama, groups=2, method="first", output=out)
    heads = tiny.tensors(llama)[f"{KEYS}.weight"].unflatten(0, (tiny.HEADS, -1))
    assert torch.equal(tiny.tensors(out)[f"{KEYS}.weight"], heads[[0, 2]].flatten(0, 1))


def test_random_follows_the_seed_and_the_sources_scale(llama, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        surgery.convert(llama, groups=2, method="random", seed=seed, output=name)
    a, b, c = (tiny.tensors(tmp_path / name)[f"{KEYS}.weight"] for name in "abc")
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert a.std().item() == pytest.approx(tiny.tensors(llama)[f"{KEYS}.weight"].std().item(), rel=0.15)
    assert not tiny.tensors(tmp_path / "a")[f"{KEYS}.bias"].any()
