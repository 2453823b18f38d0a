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
from surgery.engines.vllm import WINDOW_FAMILIES
from surgery.inference.decoding import greedy
from tests import tiny
from tests.engines import routes

pytestmark = [pytest.mark.slow, pytest.mark.skipif("VLLM" not in os.environ, reason="needs vLLM")]


def served(folders, prompts, count, gpus=1):
    """In one process, since vLLM is slow to import."""
    (asked := folders[0].with_name("asked.json")).write_text(
        json.dumps({"prompts": prompts, "count": count, "gpus": gpus})
    )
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
    served([stock for _, stock in found.values()], [routes.tokens().tolist()], routes.DECODED)
    return found


@torch.no_grad()
def assert_as_in_transformers(result, folder, tolerance, context, gpus=1):
    model = tiny.load(folder)
    for request in result["requests"]:
        tokens, found = torch.tensor(request["tokens"]), torch.tensor(request["log_probabilities"])
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        assert_close(found, expected[-len(found) :], atol=tolerance, rtol=0)

    shapes, groups = Source.locate(folder).architecture.shapes, result["groups"]
    if not any(shape.recurrent for shape in shapes):  # a block is a page in each layer of the largest group
        blocks = sum(
            -(-(each["window"] or context) // each["block"]) + bool(each["window"]) for each in groups
        )
        in_float32 = gpus * blocks * max(group["page_bytes"] for group in groups)
        assert in_float32 == 2 * ENGINES["vllm"].cache_bytes(shapes, context, gpus=gpus)


@pytest.mark.parametrize("name", routes.names("vllm"))
def test_it_gives_the_log_probabilities_of_transformers_and_pads_its_cache_as_we_say(name, folders):
    model, stock = folders[name]
    assert_as_in_transformers(result_in(stock), model, routes.tolerance(name), 1024)


@pytest.fixture(scope="module")
def by_head(request, tmp_path_factory):
    """The folder of each family and count of GPUs that was selected."""
    cases = [each.callspec.params for each in request.session.items if "by_head" in each.fixturenames]
    found = {
        (c["family"], c["gpus"]): routes.by_head(c["family"], tmp_path_factory.mktemp("heads")) for c in cases
    }
    prompts = [tiny.tokens(1, length)[0].roll(length).tolist() for length in (150, 70, 9)]
    for gpus in {gpus for _, gpus in found}:
        served([folder for key, folder in found.items() if key[1] == gpus], prompts, routes.DECODED, gpus)
    return found


@pytest.mark.parametrize(
    ("family", "gpus"), [*((each, 1) for each in routes.BY_HEAD), *((each, 2) for each in WINDOW_FAMILIES)]
)
def test_windows_by_head_with_requests_together_chunked_prefill_and_a_prefix_hit(family, gpus, by_head):
    result = result_in(by_head[family, gpus])
    assert result["cached"] >= 128 and len(result["requests"]) == 4
    assert_as_in_transformers(result, by_head[family, gpus], 1e-3, 256, gpus)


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
    served([stock], [prompt], 24)
    tokens = result_in(stock)["requests"][0]["tokens"]
    assert len(prompt) == 300
    assert tokens[300:] == greedy(tiny.load(model), [prompt], 24, [])[0]
