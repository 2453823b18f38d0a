"""What earlier releases wrote still opens, and bundled code runs at both ends of transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import surgery
from surgery.modeling.families import FAMILIES
from tests import tiny

FROZEN = Path(__file__).parents[1] / "frozen"
# Each was written once, by the first release with its format. Never write one again.
CHECKPOINTS = ["stock", "grouped-v1", "encoder-decoder-v1", "linear-v2", "latent-v3"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}

WITHOUT_THIS_PACKAGE = """
import sys, torch, transformers
sys.modules["surgery"] = None
for folder, auto, inputs, expected in torch.load("cases.pt"):
    model, report = getattr(transformers, auto).from_pretrained(
        folder, trust_remote_code=True,
        output_loading_info=True, dtype="float32", attn_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4, msg=folder)
"""


def frozen_logits(name):
    return load_file(FROZEN / "logits.safetensors")[name]


def load_elsewhere(expected, **environment):
    cases = []
    for folder, logits in expected.items():
        paired = FAMILIES[surgery.inspect(folder).family].encoder_decoder
        auto = "AutoModelForSeq2SeqLM" if paired else "AutoModelForCausalLM"
        cases.append((str(folder), auto, tiny.inputs(paired), logits))
    torch.save(cases, "cases.pt")
    command = [sys.executable, "-c", WITHOUT_THIS_PACKAGE]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_frozen_checkpoint_opens(name):
    assert_close(tiny.logits(FROZEN / name), frozen_logits(name), **CLOSE)


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "latent" not in name])
def test_a_frozen_checkpoint_converts_further(name, out):
    further = {"value_ratio": "4:1"} if name == "linear-v2" else {"groups": 1}
    surgery.convert(FROZEN / name, **further, output=out)
    assert tiny.logits(out).isfinite().all()


def test_frozen_checkpoints_load_with_their_own_code():
    load_elsewhere({FROZEN / name: frozen_logits(name) for name in CHECKPOINTS})


def test_the_frozen_recipe_runs(llama, text, out):
    run = surgery.run(FROZEN / "recipe-v1.yaml", llama, data=text, output=out)
    assert (run.conversion.method, run.conversion.groups, run.evaluations[0].windows) == ("fit", 2, 2)


@pytest.mark.skipif("OTHER_TRANSFORMERS" not in os.environ, reason="`make test` names another transformers")
def test_bundled_code_gives_the_same_logits_under_the_other_transformers(tmp_path, text):
    folders = [tiny.hybrid(family, {0: {}}, tmp_path / family) for family in tiny.DECODERS]
    folders.append(Path(surgery.convert(tiny.save(tiny.build("t5"), "t5"), groups=2).output))
    for family in ("gpt2", "gpt_neox", "qwen2"):
        source = tiny.save(tiny.build(family), f"source-{family}")
        folders.append(Path(surgery.convert(source, latent_dim=8, data=text, tokens=256, tune=False).output))
    expected = {folder: tiny.logits(folder) for folder in folders}
    load_elsewhere(expected, PYTHONPATH=os.environ["OTHER_TRANSFORMERS"])
