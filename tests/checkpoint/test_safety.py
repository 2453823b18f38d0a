"""Checkpoints and recipes come from strangers."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery import SurgeryError
from surgery.checkpoint.files import INDEX
from surgery.common.json_yaml import CONFIG_BYTES, RECIPE_BYTES
from tests import tiny

LEAVES_A_MARK = "open('ran', 'w').close()\n"


class Marker:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickle_that_would_run_code_is_refused(llama, text, archive):
    tensors = tiny.tensors(llama) | {"extra": Marker()}
    torch.save(tensors, llama / "pytorch_model.bin", _use_new_zipfile_serialization=archive)
    (llama / "model.safetensors").unlink()
    for call in (lambda: surgery.convert(llama, groups=2), lambda: surgery.eval(llama, data=text)):
        with pytest.raises(SurgeryError, match="could run code"):
            call()
    assert not Path("ran").exists()


def test_code_that_transformers_took_in_is_neither_run_nor_pointed_to(text, out):
    source = tiny.save(tiny.build("phi3"), "phi3")
    (source / "modeling_phi3.py").write_text(LEAVES_A_MARK)
    classes = {
        "AutoConfig": "modeling_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    }
    tiny.edit_config(source, auto_map=classes)
    result = surgery.convert(source, groups=2, output=out, trust_remote_code=True)
    surgery.eval(source, data=text, windows=1, speed=False, recall=False, trust_remote_code=True)
    assert "read as stock Phi-3" in result.warnings[0]
    assert "auto_map" not in json.loads((out / "config.json").read_text())
    assert not [*out.glob("*.py"), *Path().glob("ran")]


def test_a_tokenizers_code_runs_only_when_trusted(llama, text, out):
    code = "from transformers import GPT2Tokenizer\nclass Own(GPT2Tokenizer): pass\n"
    (llama / "own.py").write_text(LEAVES_A_MARK + code)
    settings = json.loads((llama / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    surgery.convert(llama, groups=2, output=out)
    job = {"data": text, "windows": 1, "speed": False, "recall": False}
    with pytest.raises(SurgeryError, match=r"own\.py.*--trust-remote-code"):
        surgery.eval(out, **job)
    Path("asks.yaml").write_text("stages: [{convert: {groups: 1}}, {eval: {trust_remote_code: true}}]")
    with pytest.raises(SurgeryError, match="unknown key 'trust_remote_code'"):
        surgery.run("asks.yaml", out)
    assert not Path("ran").exists()
    surgery.eval(out, **job, trust_remote_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "key", ["attn_implementation", "_attn_implementation_internal", "_experts_implementation_internal"]
)
def test_a_config_cannot_choose_a_kernel(key):
    source = tiny.save(tiny.build("mixtral"), "mixtral")
    expected = tiny.logits(source)
    tiny.edit_config(source, **{key: "someone/kernel"})
    assert_close(tiny.logits(source), expected)


def test_a_recipe_cannot_build_objects(llama):
    Path("recipe.yaml").write_text("stages: !!python/object/apply:builtins.open [ran, w]")
    with pytest.raises(SurgeryError, match="not valid YAML"):
        surgery.run("recipe.yaml", llama)
    assert not Path("ran").exists()


@pytest.mark.parametrize("index", [INDEX, "pytorch_model.bin.index.json"])
@pytest.mark.parametrize(
    "place", ["../outside.safetensors", "{}/outside.safetensors", "sub/../../outside.safetensors"]
)
def test_an_index_cannot_reach_outside_its_folder(llama, tmp_path, index, place):
    (llama / "model.safetensors").rename("outside.safetensors")
    (llama / index).write_text(json.dumps({"weight_map": {"a": place.format(tmp_path)}}))
    with pytest.raises(SurgeryError, match="not in its own folder"):
        surgery.convert(llama, groups=2)


def test_overwrite_spares_a_link_and_whatever_a_record_points_to(llama, out):
    surgery.convert(llama, groups=2, output=out)
    (out / "mine").symlink_to(llama)
    with pytest.raises(SurgeryError, match="would delete mine"):
        surgery.convert(llama, groups=1, output=out, overwrite=True)
    record, before = json.loads((out / "surgery.json").read_text()), tiny.contents(llama)
    record["files"] += ["mine", "../llama/config.json"]
    (out / "surgery.json").write_text(json.dumps(record))
    surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert tiny.contents(llama) == before


@pytest.mark.parametrize("place", ["hf_{}", "./a/hf_{}", "https://me:{}@localhost/a/b"])
def test_a_token_in_the_wrong_place_is_not_repeated(place):
    secret = "aB3" * 12
    with pytest.raises(SurgeryError) as raised:
        surgery.inspect(place.format(secret))
    assert secret not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", " " * CONFIG_BYTES + "{}", "over the limit of 4 MiB"),
        ("config.json", '{"a":' * 70 + "1" + "}" * 70, "nested deeper"),
        (INDEX, '{"weight_map":' + "[" * 100_000, "nested deeper"),
    ],
    ids=["large", "deep", "deeper than Python goes"],
)
def test_json_past_the_limits_is_refused(llama, name, content, message):
    (llama / "model.safetensors").unlink()
    (llama / name).write_text(content)
    with pytest.raises(SurgeryError, match=message):
        surgery.convert(llama, groups=2)


def doubling(entry):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {entry.format(f'*a{n}')}\n" for n in range(50))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * RECIPE_BYTES + "\n", "over the limit"),
        ("stages: " + "[" * 1000, "nested deeper"),
        ("stages: &again [*again]", "nested deeper"),
        (doubling("[{0}, {0}]"), "fewer aliases"),
        (doubling("{{<<: [{0}, {0}]}}"), "repeat too much|unknown key"),  # a recent PyYAML drops the repeats
    ],
    ids=["large", "deep", "circular", "aliases", "merge keys"],
)
def test_a_recipe_past_the_limits_is_refused(llama, content, message):
    Path("recipe.yaml").write_text(content)
    with pytest.raises(SurgeryError, match=message):
        surgery.run("recipe.yaml", llama)
