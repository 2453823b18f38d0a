"""Against a real llama.cpp: `make test-gguf`."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from benchmarks import llama_cpp_runs
from surgery import SurgeryError
from surgery.checkpoint.source import Source
from surgery.engines.registry import ENGINES
from surgery.hub.upload_files import pack
from tests import tiny
from tests.engines import routes

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs llama.cpp")]
PROMPT = "The keeper of the lighthouse counted 12 ships, and then she went down to the harbour to meet them"


@pytest.mark.parametrize("name", routes.names("llama.cpp"))
@torch.no_grad()
def test_it_gives_the_log_probabilities_of_transformers_and_holds_the_bytes_that_we_say(name, tmp_path):
    folder, tokens = routes.convert(name, "llama.cpp", tmp_path), routes.tokens()
    gguf, expected = surgery.export(folder, gguf=True).gguf, tiny.load(folder)(tokens[None]).logits[0]
    found = llama_cpp_runs.run(gguf, tokens, routes.DECODED).logits
    # Its GELU comes from a table of 16-bit values.
    assert_close(
        found.log_softmax(-1),
        expected.log_softmax(-1),
        atol=1e-2 if name == "GPT-2" else routes.tolerance(name),
        rtol=0,
    )
    held = llama_cpp_runs.run(gguf, tokens.repeat(21), 0, "f16").cache_bytes
    assert held == pytest.approx(
        ENGINES["llama.cpp"].cache_bytes(Source.locate(folder).architecture.shapes, 21 * len(tokens)),
        rel=0.05,
    )


def test_it_quantises_and_checks_the_tokens_and_the_template(tmp_path, out, monkeypatch):
    folder, tokenizer = routes.convert("gqa", "llama.cpp", tmp_path), routes.tokenizer()
    with pytest.raises(SurgeryError, match=r"Choose --quant from .*Q4_K_M"):
        surgery.export(folder, gguf=True, quant="Q4_X")
    gguf = Path(surgery.export(folder, gguf=True, quant="q4_k_m", output=out).gguf)
    assert gguf.stat().st_size < (folder / "model.safetensors").stat().st_size / 2
    assert tiny.contents(out).keys() == pack(out).keys() == {gguf.name, "README.md", "surgery.json"}

    monkeypatch.setattr("surgery.exporting.gguf.load_tokenizer", lambda _: tokenizer)
    tokenizer.add_tokens(["is anyone"])
    with pytest.raises(SurgeryError, match="where the model expects"):
        surgery.export(folder, gguf=True)
    tokenizer.chat_template += "!"
    with pytest.raises(SurgeryError, match="chat template"):
        surgery.export(folder, gguf=True)


@torch.no_grad()
def test_a_budget_ends_in_a_gguf_that_holds_the_planned_bytes(tmp_path, out):
    routes.convert("gqa", "llama.cpp", tmp_path)
    settings = routes.FIT | {"data": tmp_path / "text.txt", "max_cache": "90%", "engine": "llama.cpp"}
    result, tokens = surgery.convert(tmp_path / "source", output=out, **settings), routes.tokens()
    gguf = result.exported.gguf
    assert Path(gguf).name in result.serve["llama.cpp"][0]
    assert_close(
        llama_cpp_runs.run(gguf, tokens, routes.DECODED).logits.log_softmax(-1),
        tiny.load(out)(tokens[None]).logits[0].log_softmax(-1),
        atol=1e-3,
        rtol=0,
    )
    held = llama_cpp_runs.run(gguf, tokens.repeat(21), 0, "f16").cache_bytes
    assert held == pytest.approx(result.plan.cache_bytes, rel=0.05)
