"""What `llama-server` holds after long chats, with the commands that we print, and what a new chat reuses.

LLAMA_CPP=.venv/llama.cpp python benchmarks/llama_server.py SOURCE CONVERTED --context 4096

`make test-gguf` builds that llama.cpp. The converted model has twice the users, so its command has twice the
slots and context. The last row keeps the server's own defaults for checkpoints and for its cache of prompts.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import psutil
import records
import servers

import surgery
from surgery.checkpoint.source import Source
from surgery.data.shipped import shipped_texts
from surgery.engines import llama_cpp
from surgery.engines.base import Serving

SYSTEM_CHARACTERS, TURN_CHARACTERS, REPLY = 2400, 160, 8


def reused(exchanges: list[tuple[Any, Any]]) -> float:
    usages = [reply.usage for _, reply in exchanges]
    cached = sum(each.prompt_tokens_details.cached_tokens for each in usages)
    return 100 * cached / sum(each.prompt_tokens for each in usages)


def measure(model: str, gguf: str, users: int, context: int, turns: int, is_printed: bool) -> dict[str, Any]:
    architecture, prose = Source.locate(model).architecture, "".join(shipped_texts("evaluation")["prose"])
    with patch.object(llama_cpp, "USERS", users):
        command = llama_cpp.server_command(architecture, gguf, Serving(context))
    command = command if is_printed else re.sub(r" --(ctx-checkpoints|cache-ram) \d+", "", command)
    pieces = (
        prose[at : at + TURN_CHARACTERS] for at in range(SYSTEM_CHARACTERS, len(prose), TURN_CHARACTERS)
    )
    system, programs = prose[:SYSTEM_CHARACTERS], Path(os.environ["LLAMA_CPP"], "build/bin")
    with servers.started(command, programs, LLAMA_ARG_LOG_VERBOSITY="4", LLAMA_ARG_THREADS="1") as server:
        chats = server.chats(
            [[next(pieces) for _ in range(turns)] for _ in range(users)], system, max_tokens=REPLY
        )
        held = psutil.Process(server.process.pid).memory_info().rss
        fresh = server.chats([[next(pieces)]], system, max_tokens=1)
        logged = server.logged_cache_bytes()
    return {
        "Users": users,
        "Memory, MiB": held / 2**20,
        "Logged cache, times what we say": logged
        / users
        / llama_cpp.LlamaCpp().cache_bytes(architecture.shapes, context),
        "Prompts reused, %": reused(chats),
        "In a new chat, %": reused(fresh),
    }


def rows(source: str, converted: str, context: int, turns: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        files = {
            each: surgery.export(each, gguf=True, output=Path(scratch, str(n))).gguf
            for n, each in enumerate((source, converted))
        }
        for name, model, times, is_printed in (
            ("The source", source, 1, True),
            ("Converted", converted, 2, True),
            ("Converted, without our flags", converted, 2, False),
        ):
            yield {"Model": name} | measure(
                model, files[model], times * llama_cpp.USERS, context, turns, is_printed
            )


@click.command(help=__doc__)
@click.argument("source")
@click.argument("converted")
@click.option("--context", default=4096)
@click.option("--turns", default=12)
def main(source: str, **options: Any) -> None:
    records.save(rows(source, **options), source)


if __name__ == "__main__":
    main()
