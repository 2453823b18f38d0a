"""Reading from the Hub, against a stand-in on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from tests import tiny

COMMIT, TOKEN = "a" * 40, "hf_" + "sEcReT7" * 5
# huggingface_hub reads its endpoint as it is imported, so the commands run in a process of their own.
COMMANDS = """
import json, sys
from click.testing import CliRunner
from surgery.cli import main
for command in sys.argv[1:]:
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    print(json.dumps([result.exit_code, result.output]))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of the current one as org/NAME."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        _, name, route, _, *rest = parts + [""] * (4 - len(parts))
        folder, file = Path(name), Path(name, *rest)
        self.server.tokens.add(self.headers["Authorization"])
        if not name or not folder.is_dir():
            status, code = (403, "GatedRepo") if name == "gated" else (401, "RepoNotFound")
            self.reply(status, b"{}", {"X-Error-Code": code})
        elif route != "resolve":
            files = tiny.contents(folder)
            tree = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()]
            info = {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.reply(200, json.dumps(tree if route == "tree" else info).encode(), {})
        elif file.is_file():
            self.server.sent += [str(file)] * (self.command == "GET")
            self.reply(200, file.read_bytes(), {"ETag": f'"{digest(file.read_bytes())}"'})
        else:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.tokens = [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def run(*commands):
            inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
            environment = inherited | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path / "home"),
                "HF_TOKEN": TOKEN,
                "HF_HUB_DISABLE_XET": "1",
                "NO_PROXY": "127.0.0.1",
            }
            done = subprocess.run(
                [sys.executable, "-c", COMMANDS, *commands], env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            assert TOKEN not in done.stdout + done.stderr
            return [json.loads(line) for line in done.stdout.splitlines()]

        server.run = run
        yield server
        server.shutdown()


def test_only_the_weights_that_are_used_are_downloaded_and_no_token_is_kept(hub, llama, gpt2):
    torch.save(tiny.tensors(gpt2), gpt2 / "pytorch_model.bin")
    (gpt2 / "model.safetensors").unlink()
    (llama / "model.safetensors").unlink()
    tiny.build("llama").save_pretrained(llama, max_shard_size="60KB")
    wanted = {f"{folder.name}/{name}" for folder in (llama, gpt2) for name in tiny.contents(folder)}
    (llama / "original").mkdir()
    strays = "consolidated.safetensors", "original/tokenizer.model", "model.onnx", "pytorch_model.bin"
    for name in (*strays, "model-00001-of-00009.safetensors", "adapter_model.safetensors"):
        (llama / name).write_text(name)
    results = hub.run("convert org/llama --groups 2 -o a", "convert org/gpt2 --groups 2 -o b")
    assert [code for code, _ in results] == [0, 0], results
    assert set(hub.sent) == wanted
    assert f"Bearer {TOKEN}" in hub.tokens
    assert not any(TOKEN.encode() in content for content in tiny.contents(Path("a")).values())
    assert json.loads(Path("a/surgery.json").read_text())["stages"][0]["source"]["revision"] == COMMIT


def test_a_refusal_says_what_to_do_and_downloads_only_the_config(hub, llama, gpt2):
    tiny.edit_config(gpt2, quantization_config={"quant_method": "awq"})
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text("{}")
    cases = {
        "convert org/gated --groups 2": "Accept its terms",
        "convert org/mistyped --groups 2": "Check the spelling; for a private model, run `hf auth login`",
        "convert org/adapter --groups 2": "Merge it first",
        "convert org/gpt2 --groups 2": "quantise the result",
        "convert org/llama --groups 3": "Choose --groups from 1, 2",
        "convert org/llama --linear-layers 7": "has no layer 7",
        "convert org/llama --groups 2 -o llama": "not an earlier output",
        "uptrain org/llama": "--teacher",
    }
    for (code, output), message in zip(hub.run(*cases), cases.values(), strict=True):
        assert code == 1
        assert message in output
    assert set(hub.sent) <= {
        f"llama/{name}" for name in tiny.contents(llama) if "safetensors" not in name
    } | {"gpt2/config.json"}
