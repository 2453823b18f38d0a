import json
from pathlib import Path

import pytest
import yaml
from torch.testing import assert_close

import surgery
from surgery import SurgeryError
from surgery.cli import main
from tests import tiny

REPO = "me/model"


@pytest.fixture
def model(gpt2, out):
    surgery.convert(gpt2, groups=2, output=out)
    return out


def writes(hub):
    return [request for request in hub.requests if not request.startswith("GET")]


def test_what_is_pushed_is_the_model_and_nothing_else(hub, gpt2, text, out, monkeypatch):
    monkeypatch.setattr("surgery.checkpoint.writer.SHARD_BYTES", 50_000)
    (gpt2 / "LICENSE").write_text("MIT")
    surgery.uptrain(surgery.convert(gpt2, groups=2).output, data=text, tokens=256, output=out)
    wanted = tiny.contents(out).keys() - {"training.jsonl"}
    for stray in (".env", "optimizer.pt", "notes.txt", "mine.py", "photo.png", "model-9-of-9.safetensors"):
        (out / stray).write_text("private")
    result = surgery.push(out, "model", private=True)
    assert hub.branches["main"].keys() == wanted == result.files.keys()
    assert (result.repo_id, hub.commits, hub.private) == (REPO, 1, True) and len(hub.large) > 1
    assert_close(tiny.logits(tiny.load(REPO)), tiny.logits(out), atol=0, rtol=0)


def test_a_model_from_the_hub_is_named_as_the_base(hub, llama, out):
    hub.branches["main"] = tiny.contents(llama) | {"README.md": b"---\nlicense: apache-2.0\n---\n"}
    surgery.convert(REPO, groups=2, output=out)
    _, metadata, body = (out / "README.md").read_text().split("---", 2)
    assert yaml.safe_load(metadata).items() >= {"base_model": REPO, "license": "apache-2.0"}.items()
    assert f"surgery convert {REPO} --groups 2" in body


def test_old_weights_go_in_the_same_commit_on_that_branch_alone(hub, model, capsys):
    shadows = [
        "adapter_config.json",
        "chat_template.jinja",
        "model.safetensors.index.json",
        "pytorch_model.bin",
    ]
    old = dict.fromkeys([*shadows, "LICENSE", "notes.md", "onnx/model.safetensors"], b"old")
    hub.branches["main"] = dict(old)
    main(["push", str(model), REPO, "--revision", "v2", "--dry-run", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["deleted"] == shadows and not writes(hub)
    main(["push", str(model), REPO, "--revision", "v2"], standalone_mode=False)
    assert hub.branches["v2"].keys() & old.keys() == old.keys() - set(shadows)
    assert (hub.branches["main"], hub.commits) == (old, 1)


def test_private_on_a_public_repo_sends_nothing(hub, model):
    hub.branches["main"] = {}
    with pytest.raises(SurgeryError, match="already public"):
        surgery.push(model, REPO, private=True)
    assert not writes(hub)


def test_a_passing_fault_is_retried_and_a_failed_push_can_be_run_again(hub, model):
    hub.faults = {"commit": [503] * 3}
    with pytest.raises(SurgeryError, match=r"503.*run again"):
        surgery.push(model, REPO)
    hub.faults = {"create": [503], "validate": [502], "commit": [503], "whoami": [500]}
    assert surgery.push(model, REPO).url.startswith(hub.url)
    assert hub.commits == 1 and "model.safetensors" in hub.branches["main"]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"whoami": [401]}, "does not accept your token"),
        ({"create": [403]}, "may not write there"),
        ({"preupload": [403]}, "may not write there"),
        ({"large": [400]}, "run the same command again"),
    ],
)
def test_a_refusal_by_the_hub_says_what_to_do(hub, model, faults, message):
    hub.faults = faults
    with pytest.raises(SurgeryError, match=message):
        surgery.push(model, REPO)
    assert not hub.commits


def test_what_is_wrong_here_is_said_before_anything_is_sent(hub, model, gpt2, text, monkeypatch):
    def refused(message, folder=model, repo=REPO):
        with pytest.raises(SurgeryError, match=message):
            surgery.push(folder, repo)

    refused("that surgery wrote", gpt2)
    refused("OWNER/NAME", repo="a/b/c")
    (model / "LICENSE").symlink_to(text)
    refused("links are never sent")
    (model / "LICENSE").unlink()
    assert not writes(hub)
    hub.shutdown()
    hub.server_close()
    refused("Check the network")
    monkeypatch.delenv("HF_TOKEN")
    refused("hf auth login")
    assert "model.safetensors" in surgery.push(model, REPO, dry_run=True).files
    (model / "model.safetensors").unlink()
    refused("lacks model.safetensors")


def test_a_recipe_ends_with_a_push_once_the_repo_is_named(hub, llama, text, out):
    Path("ship.yaml").write_text(
        "stages: [convert: {groups: 2}, eval: {speed: false}, push: {private: true}]"
    )
    with pytest.raises(SurgeryError, match="--repo-id"):
        surgery.run("ship.yaml", llama, data=text, output=out)
    surgery.run("ship.yaml", llama, data=text, output=out, repo_id=REPO, dry_run=True)
    assert not out.exists() and not writes(hub)
    run = surgery.run("ship.yaml", llama, data=text, output=out, repo_id=REPO)
    assert f"{run.evaluations[0].kl:.4f}".encode() in hub.branches["main"]["README.md"] and hub.private

    Path("plain.yaml").write_text("stages: [convert: {groups: 1}]")
    hub.faults = {"preupload": [403]}
    with pytest.raises(SurgeryError, match="only needs `surgery push`"):
        surgery.run("plain.yaml", llama, repo_id=REPO)
    assert Path("llama-mqa/config.json").exists()
