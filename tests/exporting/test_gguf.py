"""Against a real llama.cpp: `make test-gguf`. Its converter knows only real tokenizers."""

import os
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

import surgery
from surgery import SurgeryError
from surgery.exporting.gguf import LlamaCpp
from surgery.hub.upload_files import pack
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs llama.cpp")]
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 49_152}
LLAMA = SHAPE | {"attention_bias": False, "mlp_bias": False, "rms_norm_eps": 1e-5}
GPT2 = {"n_embd": 256, "n_inner": None, "vocab_size": 49_152}
PROMPT = "The keeper of the lighthouse counted 12 ships, and then she went down to the harbour to meet them"


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def converted(kind, tokenizer):
    if kind == "hybrid":
        folder = tiny.hybrid(
            "llama", {layer: {"key_dim": 64, "value_dim": 64} for layer in (0, 2)}, kind, **LLAMA
        )
    else:
        family, shape, groups = ("llama", LLAMA, 2) if kind == "gqa" else ("gpt2", GPT2, 1)
        folder = Path(surgery.convert(tiny.save(tiny.build(family, **shape), kind), groups=groups).output)
    tokenizer.save_pretrained(folder)
    return folder


def last_logits(gguf):
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--threads", "1"]
    program = Path(os.environ["LLAMA_CPP"], "bin/llama-debug")
    subprocess.run(
        [program, "-m", gguf, "-p", PROMPT, "--save-logits", *exact], check=True, capture_output=True
    )
    return torch.from_numpy(numpy.fromfile(f"data/llamacpp-{Path(gguf).stem}.bin", numpy.float32))


@pytest.mark.parametrize("kind", ["gqa", "hybrid", "mqa"])
def test_llama_cpp_gives_the_logits_that_transformers_does(kind, tokenizer):
    folder = converted(kind, tokenizer)
    expected = tiny.load(folder)(tokenizer(PROMPT, return_tensors="pt").input_ids).logits[0, -1]
    assert_close(last_logits(surgery.export(folder, gguf=True).gguf), expected, atol=1e-2, rtol=0)


def test_it_quantises_and_checks_the_tokens_and_the_template(tokenizer, out):
    folder = converted("gqa", tokenizer)
    with pytest.raises(SurgeryError, match=r"Choose --quant from .*Q4_K_M"):
        surgery.export(folder, gguf=True, quant="Q4_X")
    gguf = Path(surgery.export(folder, gguf=True, quant="q4_k_m", output=out).gguf)
    assert gguf.stat().st_size < (folder / "model.safetensors").stat().st_size / 4
    assert tiny.contents(out).keys() == pack(out).keys() == {gguf.name, "README.md", "surgery.json"}

    llama_cpp = LlamaCpp.find(None, "F32")
    tokenizer.add_tokens(["lighthouse counted"])
    with pytest.raises(SurgeryError, match="where the model expects"):
        llama_cpp.check(gguf, tokenizer, [PROMPT])
    tokenizer.chat_template += "!"
    with pytest.raises(SurgeryError, match="chat template"):
        llama_cpp.check(gguf, tokenizer, [])
