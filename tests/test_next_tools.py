"""Bundled outputs in the tools that users run next, with the real packages: `make test-tools`."""

import base64
import json
import math
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import surgery
from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("llmcompressor"), reason="needs the tools")]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4}
FIT = {"tokens": 512, "seq_len": 32, "tune": False, "dtype": "float32", "device": "cpu"}
KINDS = {
    "windows by head": "0: window 8 global 1; 1: window 8 fitted",
    "windows": "1: window 8",
    "uneven heads": "1: heads 2",
    "latent": "0,1: latent 128+32",
    "linear": "1: linear",
}


@pytest.fixture(scope="module", params=KINDS)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    (folder / "text.txt").write_text(tiny.prose(), encoding="utf-8")
    source = tiny.save(tiny.build("llama", initializer_range=0.05, **SIZES), folder / "source")
    surgery.convert(
        source, layers=KINDS[request.param], data=folder / "text.txt", output=folder / "model", **FIT
    )
    return folder / "model"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options).eval()


def rows():
    return Dataset.from_dict({"input_ids": tiny.tokens(4, 24).tolist(), "attention_mask": [[1] * 24] * 4})


def lora(folder):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(load(folder), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted = tiny.logits(model)
    assert_close(tiny.logits(merged := model.merge_and_unload()), adapted, atol=1e-3, rtol=0)
    return merged


def sft(folder):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        "work", max_steps=2, learning_rate=1e-3, use_cpu=True, bf16=False, save_strategy="no"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    (trainer := SFTTrainer(load(folder), settings, train_dataset=rows(), processing_class=tokenizer)).train()
    return trainer.model


def bitsandbytes(folder):
    """Its CPU kernel takes no layer as narrow as a linear layer's gates."""
    settings = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "a_proj", "b_proj"])
    return load(folder, quantization_config=settings, device_map="cpu")


def compressed(folder, recipe, **options):
    from llmcompressor import oneshot

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    oneshot(
        model := load(folder), processor=tokenizer, recipe=recipe, trust_remote_code_model=True, **options
    )
    return model


def fp8(folder):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    return compressed(
        folder, QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])
    )


def gptq(folder):
    from llmcompressor.modifiers.quantization import GPTQModifier

    return compressed(
        folder, GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"]), dataset=rows()
    )


@pytest.mark.parametrize("tool", [lora, sft, bitsandbytes, fp8, gptq])
def test_the_result_saves_reloads_decodes_and_is_scored_as_transformers_scores_it(converted, tool, text):
    tool(converted).save_pretrained("next")
    (tokenizer := load_tokenizer(Source.locate(converted))).save_pretrained("next")
    model = load("next", dtype="float32")
    with torch.no_grad():
        shown = {
            "min_new_tokens": 6,
            "max_new_tokens": 6,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        decoded = model.generate(tiny.tokens(1, 12), do_sample=False, use_cache=True, **shown)
        whole = model(decoded.sequences).logits[0, 11:-1]
        assert (torch.cat(decoded.logits) - whole).norm() < (0.1 if tool is fp8 else 0.02) * whole.norm()
        tokens = torch.tensor(tokenizer(text.read_text()).input_ids[:64]).view(2, 32)
        expected = model(tokens, labels=tokens).loss.exp().item()
    plain = {
        "seq_len": 32,
        "windows": 2,
        "speed": False,
        "recall": False,
        "dtype": "float32",
        "device": "cpu",
    }
    result = surgery.eval("next", baseline=converted, data=text, **plain)
    assert result.kl > 0 and math.isclose(result.model.perplexity, expected, rel_tol=0.01)
    assert (
        Source.locate(converted).config["surgery"]
        == json.loads(Path("next/config.json").read_text())["surgery"]
    )


def test_tekken_beside_a_chat_template_changes_nothing():
    source = tiny.save(tiny.build("mistral"), Path("plain"), chat=True)
    special = ["<unk>", "<s>", "</s>", "<pad>", "[INST]", "[/INST]"]
    tekken = {
        "config": {
            "num_vocab_tokens": 256,
            "default_vocab_size": 262,
            "default_num_special_tokens": 6,
            "pattern": ".",
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": each, "is_control": True} for n, each in enumerate(special)
        ],
    }
    Path(shutil.copytree(source, "both"), "tekken.json").write_text(json.dumps(tekken))
    turns = [{"role": "user", "content": "Which way is north?"}]
    plain, both = (
        load_tokenizer(Source.locate(each)).apply_chat_template(turns) for each in (source, "both")
    )
    assert plain == both
