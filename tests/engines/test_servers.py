"""Each engine's own server, started with the command that we print: `make test-engines`."""

import os
import re
import shlex
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch

import surgery
from benchmarks import servers
from surgery.checkpoint.source import Source
from surgery.cli import main
from surgery.engines.registry import ENGINES
from tests import tiny
from tests.engines import routes

pytestmark = pytest.mark.slow
CONTEXT, REPLY, SYSTEM = 1024, 8, "You keep a lighthouse, and you answer briefly."
USERS = [[f"Ship {user} is {turn} miles out. What do you see?" for turn in range(3)] for user in range(3)]


def printed(engine, folder, **settings):
    """The converted folder and its serving command, once the commands before that have run."""
    source = routes.source("llama", routes.PLAIN | {"num_hidden_layers": 4}, folder)
    job = routes.FIT | {"data": folder / "text.txt", "context": CONTEXT, "engine": engine} | settings
    result = surgery.convert(source, output=folder / "model", **job)
    *before, serve = result.serve[engine]
    for command in before:
        main(shlex.split(command)[1:], standalone_mode=False)
    return folder / "model", serve


@torch.no_grad()
def assert_replies_as_in_transformers(server, folder, tolerance, token_of):
    """Rounding may break a near tie either way, so each token must be about the likeliest."""
    model, tokenizer = tiny.load(folder), routes.tokenizer()
    options = {"max_tokens": REPLY, "logprobs": True, "extra_body": {"return_token_ids": True}}
    exchanges = server.chats(USERS, SYSTEM, **options)
    assert len(exchanges) == 9
    for messages, reply in exchanges:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        said = reply.choices[0].logprobs.content
        assert reply.usage.prompt_tokens == len(prompt) and said
        tokens = torch.tensor(token_of(reply.choices[0]))
        read = torch.tensor([prompt + tokens[:-1].tolist()])
        expected = model(read).logits[0, len(prompt) - 1 :].log_softmax(-1)
        chosen = expected.gather(1, tokens[:, None])[:, 0]
        assert [each.logprob for each in said] == pytest.approx(chosen.tolist(), abs=tolerance)
        assert (expected.amax(1) - chosen).max() <= tolerance


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs llama.cpp")
@pytest.mark.parametrize(
    "settings",
    [
        {"max_cache": "90%"},
        {"window_layers": "0,1,3", "window": routes.WINDOW, "cache_dtype": "q8_0"},
        {"groups": 1, "method": "fit"},
    ],
)
def test_llama_server(settings, tmp_path):
    folder, command = printed("llama.cpp", tmp_path, **settings)
    programs = Path(os.environ["LLAMA_CPP"], "build/bin")
    with servers.started(command, programs, LLAMA_ARG_LOG_VERBOSITY="4", LLAMA_ARG_THREADS="1") as server:
        assert_replies_as_in_transformers(
            server, folder, 0.1, lambda choice: [each.id for each in choice.logprobs.content]
        )
        logged = server.logged_cache_bytes()
    share = 34 / 64 if "cache_dtype" in settings else 1
    said = ENGINES["llama.cpp"].cache_bytes(Source.locate(folder).architecture.shapes, CONTEXT, share)
    assert logged == pytest.approx(4 * said, rel=0.01)


@pytest.mark.skipif("VLLM" not in os.environ, reason="needs vLLM")
def test_vllm_serve(tmp_path):
    folder, command = printed("vllm", tmp_path, max_cache="40%")
    stand_in = tmp_path / "vllm"
    script = Path(__file__).with_name("in_vllm.py")
    stand_in.write_text(f'#!/bin/sh\nexec "{os.environ["VLLM"]}/bin/python" "{script}" "$@"\n')
    stand_in.chmod(0o755)
    with servers.started(command, tmp_path) as server:
        assert_replies_as_in_transformers(server, folder, 0.25, lambda choice: choice.token_ids)

        def usage():
            with urlopen(str(server.client.base_url.join("/metrics"))) as metrics:
                return float(
                    re.search(r"^vllm:kv_cache_usage_perc\S* (.+)$", metrics.read().decode(), re.M)[1]
                )

        # One request fills the context. Its first steps still hold what was prefilled.
        ending = {"max_tokens": 64, "stream": True, "extra_body": {"ignore_eos": True}}
        prompt = list(range(100, 100 + CONTEXT - 64))
        held = [
            usage() for _ in server.client.completions.create(model=server.model, prompt=prompt, **ending)
        ]
        log = server.log.read_text(errors="replace")
    room = int(re.search(r"'kv_cache_memory_bytes': (\d+)", log)[1])
    said = ENGINES["vllm"].cache_bytes(Source.locate(folder).architecture.shapes, CONTEXT)
    assert max(held[8:]) * room == pytest.approx(said, rel=0.01)
