"""The checkpoints and recipes that earlier releases wrote still open."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import surgery
from tests import tiny

FROZEN = Path(__file__).parents[1] / "frozen"
# Each was written once, by the first release with its format. Never write one again.
CHECKPOINTS = ["stock", "grouped-v1", "encoder-decoder-v1", "linear-v2", "latent-v3"]
CHECKPOINTS += ["window-v4", "summary-v4", "constant-v4"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def frozen_logits(name):
    return (load_file(FROZEN / "runs-v2/logits.safetensors") | load_file(FROZEN / "logits.safetensors"))[name]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_frozen_checkpoint_opens(name):
    assert_close(tiny.logits(FROZEN / name), frozen_logits(name), **CLOSE)


@pytest.mark.parametrize("name", CHECKPOINTS[:4])
def test_a_frozen_checkpoint_converts_further(name, out):
    further = {"value_ratio": "4:1"} if name == "linear-v2" else {"groups": 1}
    surgery.convert(FROZEN / name, **further, output=out)
    assert tiny.logits(out).isfinite().all()


def test_the_frozen_recipe_runs(llama, text, out):
    run = surgery.run(FROZEN / "recipe-v1.yaml", llama, data=text, output=out)
    assert (run.conversion.method, run.conversion.after.kv_heads, run.evaluations[0].windows) == ("fit", 2, 2)
