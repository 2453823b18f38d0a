"""Against vLLM's own wheel, on a CPU: `make test-engines`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.checkpoint.source import Source
from surgery.data.shipped import shipped_texts
from surgery.engines.base import BUNDLED_CODE
from surgery.engines.registry import ENGINES
from surgery.inference.decoding import greedy
from tests import tiny
from tests.engines import routes

pytestmark = [pytest.mark.slow, pytest.mark.skipif("VLLM" not in os.environ, reason="needs vLLM")]


def served(folders, prompt, count):
    """In one process, since vLLM is slow to import."""
    (asked := folders[0].with_name("asked.json")).write_text(json.dumps({"prompt": prompt, "count": count}))
    script = Path(__file__).with_name("in_vllm.py")
    done = subprocess.run(
        [Path(os.environ["VLLM"], "bin/python"), script, asked, *folders], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def result_in(folder):
    assert not (error := folder / "vllm.error").exists(), error.read_text()[-3000:]
    return json.loads((folder / "vllm.json").read_text())


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    """The converted and the stock folder of each route that was selected."""
    found = {}
    for item in request.session.items:
        if "folders" in item.fixturenames:
            model = routes.convert(
                name := item.callspec.params["name"], "vllm", tmp_path_factory.mktemp("route")
            )
            architecture = Source.locate(model).architecture
            bundled = architecture.bundled and ENGINES["vllm"].require(architecture) != BUNDLED_CODE
            found[name] = (
                model,
                Path(surgery.export(model, output=model.with_name("stock")).output) if bundled else model,
            )
    served([stock for _, stock in found.values()], routes.tokens().tolist(), routes.DECODED)
    return found


@pytest.mark.parametrize("name", routes.names("vllm"))
@torch.no_grad()
def test_it_gives_the_log_probabilities_of_transformers_and_pads_its_cache_as_we_say(name, folders):
    model, stock = folders[name]
    result = result_in(stock)
    tokens = torch.tensor(result["tokens"])
    expected = tiny.load(model)(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert_close(torch.tensor(result["log_probabilities"]), expected, atol=routes.tolerance(name), rtol=0)

    shapes, groups = Source.locate(model).architecture.shapes, result["groups"]
    if not any(shape.recurrent for shape in shapes):  # a block is a page in each layer of the largest group
        blocks = sum(-(-(each["window"] or 1024) // each["block"]) + bool(each["window"]) for each in groups)
        in_float32 = blocks * max(group["page_bytes"] for group in groups)
        assert in_float32 == 2 * ENGINES["vllm"].cache_bytes(shapes, 1024)


@torch.no_grad()
def test_a_real_windowed_model_gives_the_greedy_tokens_of_transformers(tmp_path):
    """WINDOWED_MODEL may name one that is converted already."""
    if not (model := os.environ.get("WINDOWED_MODEL")):
        asked = {"window_layers": "0,4,10,16,22,25", "tokens": 4096, "tune": False, "context": 1024}
        model = surgery.convert(
            "HuggingFaceTB/SmolLM2-135M-Instruct", engine="vllm", output="real", **asked
        ).output
    stock = Path(surgery.export(model, output=tmp_path / "stock").output)
    prompt = routes.tokenizer()(shipped_texts("evaluation")["prose"][0][:4000]).input_ids[:300]
    served([stock], prompt, 24)
    tokens = result_in(stock)["tokens"]
    assert len(prompt) == 300
    assert tokens[300:] == greedy(tiny.load(model), [prompt], 24, [])[0]
