"""Pooling that should lose nothing, or should equal a plain mean, does so in each family."""

from dataclasses import replace

import pytest
from torch.testing import assert_close

import surgery
from surgery.conversion.planning import plan_conversion
from surgery.conversion.stage import convert_checkpoint
from surgery.plans.heads import grouped_shapes
from surgery.settings.recipe import Recipe
from tests import anatomy, tiny

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.mark.varied_families
def test_a_conversion_that_removes_nothing_keeps_the_logits(source, out):
    recipe = Recipe.build({"model": source, "output": out, "stages": [{"convert": {"groups": 1}}]})
    plan = plan_conversion(recipe, overwrite=False)
    all_heads = tuple(grouped_shapes(plan.source.architecture, tiny.HEADS).values())
    convert_checkpoint(
        replace(
            plan,
            request=replace(
                plan.request, converted=plan.source.architecture.with_shapes(dict(enumerate(all_heads)))
            ),
        )
    )
    assert_close(tiny.logits(out), tiny.logits(source), **CLOSE)


@pytest.mark.parametrize("method", ["mean", "first"])
@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_heads_convert_back_without_loss(family, method, groups, tmp_path, out):
    expanded = anatomy.repeat_heads(tiny.build(family), groups)
    surgery.convert(tiny.save(expanded, tmp_path / "mha"), groups=groups, method=method, output=out)
    assert_close(tiny.logits(out), tiny.logits(expanded), **CLOSE)


@pytest.mark.varied_families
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
