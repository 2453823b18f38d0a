"""Outputs load in a fresh process without this package, at both ends of the supported transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import surgery
from surgery.checkpoint.source import Source
from tests import tiny
from tests.battery.cases import LAYOUTS, rows
from tests.released.test_checkpoints import CHECKPOINTS, FROZEN, frozen_logits

FRESH_PROCESS = """
import sys, torch, transformers
sys.modules["surgery"] = None
for folder, auto, bundled, inputs, expected, options in torch.load("cases.pt"):
    load, kernel = getattr(transformers, auto).from_pretrained, options["kernel"]
    model, report = load(
        folder, trust_remote_code=bundled, output_loading_info=True, dtype="float32", **kernel
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    torch.testing.assert_close(model(**inputs).logits, expected, msg=folder, **options["close"])
    if bundled and options["saves"]:
        model.save_pretrained(again := "saved-" + "-".join(folder.split("/")[-2:]))
        torch.testing.assert_close(load(again, trust_remote_code=True, **kernel)(**inputs).logits, expected)
        try:
            load(folder, trust_remote_code=False)
        except ValueError:
            continue
        raise SystemExit(folder + " loaded as a stock model")
"""


def entry(folder, expected=None, exact=True):
    """With `exact` it has the package's own kernel, and is saved and loaded again."""
    model = Source.locate(folder).architecture
    eager = not exact or model.attention_kernel == "eager"
    options = {
        "kernel": {"attn_implementation": "eager"} if eager else {},
        "close": {} if exact else {"atol": 1e-4, "rtol": 1e-4},
        "saves": exact,
    }
    logits = tiny.logits(folder) if expected is None else expected
    return (
        str(folder),
        model.auto_class,
        model.bundled,
        tiny.inputs(model.family.encoder_decoder),
        logits,
        options,
    )


def load_elsewhere(entries, **environment):
    torch.save(entries, "cases.pt")
    command = [sys.executable, "-c", FRESH_PROCESS]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.fixture(params=["a few", pytest.param("the rest", marks=pytest.mark.exhaustive)])
def folders(request, built):
    def first(family, name):
        return name in ("gqa", "latent", "linear and gqa", "window") and family in ("llama", "gpt2", "gemma2")

    def repeats(family, name):
        """A fit writes the modules that pooling does, and a variant those of other layouts."""
        return family != "llama" and (name == "fit" or LAYOUTS[name].is_variant)

    wanted = request.param != "the rest"
    cases = [(family, name) for family, name, _ in rows() if not repeats(family, name)]
    return [built(*case).folder for case in cases if first(*case) == wanted]


def test_outputs_and_frozen_checkpoints_load_with_their_own_code(folders):
    frozen = (entry(FROZEN / name, frozen_logits(name), exact=False) for name in CHECKPOINTS)
    load_elsewhere([*map(entry, folders), *frozen])


@pytest.mark.skipif("OTHER_TRANSFORMERS" not in os.environ, reason="`make test` names another transformers")
def test_bundled_code_gives_the_same_logits_under_the_other_transformers(folders):
    t5 = Path(surgery.convert(tiny.save(tiny.build("t5"), "t5"), groups=2).output)
    entries = [entry(folder, exact=False) for folder in (*folders, t5)]
    load_elsewhere(entries, PYTHONPATH=os.environ["OTHER_TRANSFORMERS"])
