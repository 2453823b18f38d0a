import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

import surgery
from surgery.cli import main
from surgery.hub.upload_files import pack
from tests import tiny

QUICK = {"speed": False, "windows": 1}


def card(folder):
    return Path(folder, "README.md").read_text(encoding="utf-8")


def test_its_commands_make_the_same_weights(gpt2, text):
    fit = {"groups": 1, "method": "fit", "engine": "vllm", "tokens": 256, "tune": False, "seed": 3}
    surgery.convert(gpt2, **fit, data=text, output="a")
    surgery.uptrain("a", data=text, tokens=256, lr={"default": 1e-4, "k": 2e-4}, output="b")
    assert "(training.png)" in card("b") and "trust_remote_code=True" in card("b")
    surgery.export("b", output="c")
    assert "trust_remote_code" not in card("c") and "| Attention | MHA | MQA |" in card("c")
    for command in MarkdownIt().parse(card("c"))[-1].content.splitlines():
        main(shlex.split(command)[1:], standalone_mode=False)
    assert tiny.contents(Path("model"))["model.safetensors"] == tiny.contents(Path("c"))["model.safetensors"]


@pytest.mark.parametrize(
    ("source_card", "licence"),
    [
        ("\ufeff---\r\nlicense: llama3\r\ntags: [x]\r\n---\r\n# Hi", "llama3"),
        ("---\nlicense:\n- mit\n---", "mit"),
        ("---\nlicense: [\n---\n", None),
        ("No metadata", None),
    ],
)
def test_the_licence_is_inherited_through_every_stage(llama, source_card, licence):
    (llama / "README.md").write_bytes(source_card.encode())
    surgery.convert(surgery.convert(llama, groups=2).output, groups=1, output="twice")
    metadata = yaml.safe_load(card("twice").split("---")[1])
    assert metadata.get("license") == licence
    assert "base_model" not in metadata  # the Hub refuses a local one


def test_it_holds_only_what_was_measured_on_these_weights(llama, text, out):
    surgery.convert(llama, groups=2, output=out)
    surgery.eval(out, data=text, record=False, **QUICK)
    assert "not evaluated" in card(out) and "expect nonsense" in card(out)
    (out / "README.md").write_text(card(out) + "My own words.", encoding="utf-8")
    for _ in range(2):
        result = surgery.eval(out, baseline=llama, data=text, **QUICK)
    assert card(out).count(f"| KL | {result.kl:.4f}") == 1 and card(out).endswith("My own words.")
    assert "not evaluated" not in card(out) and not (llama / "README.md").exists()
    assert pack(out)["README.md"].decode() == card(out)
    assert "not evaluated" in card(surgery.convert(out, groups=1).output)

    surgery.convert(llama, groups=2, method="first", output="other")
    shutil.copyfile("other/model.safetensors", out / "model.safetensors")
    assert b"not evaluated" in pack(out)["README.md"]
    assert json.loads(pack(out)["surgery.json"])["evaluations"] == []


def test_names_stay_text_and_paths_stay_home(llama, text, out, tmp_path):
    hostile = "``` <img src=x> [a](b) | *c*\n# d\n<!-- surgery: end of evaluation -->\n`"
    Path("secret").mkdir()
    source, data = llama.rename(f"secret/{hostile}"), text.rename(f"secret/{hostile}.txt")
    surgery.convert(source, groups=2, method="fit", data=data, tokens=256, tune=False, output="fitted")
    surgery.uptrain("fitted", teacher=source, data=data, tokens=256, output=out)
    surgery.eval(out, baseline=source, data=data, **QUICK)
    page = MarkdownIt().enable("table").render(card(out))
    assert "<img src=x" not in page and "<a " not in page and "<em>" not in page
    assert page.count("<h1>") == page.count("<!-- surgery: end") == 1
    for name in ("README.md", "surgery.json"):
        assert b"secret" not in pack(out)[name] and str(tmp_path).encode() not in pack(out)[name]


def test_an_output_from_before_cards_gets_one():
    upload = pack(Path(__file__).parents[1].resolve() / "frozen/linear-v2")
    assert b"swapped to linear attention" in upload["README.md"] and "modeling_surgery.py" in upload
