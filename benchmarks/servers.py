"""Start a server on loopback with a command that `surgery` printed, and chat with it."""

import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

Message = dict[str, str]


@dataclass(frozen=True)
class Server:
    client: openai.OpenAI
    model: str
    process: subprocess.Popen[bytes]
    log: Path

    def logged_cache_bytes(self) -> float:
        """Of `llama-server`, at a verbosity of 4."""
        sizes = re.findall(r"llama_kv_cache: size = *([0-9.]+) MiB", self.log.read_text(errors="replace"))
        return sum(map(float, sizes)) * 2**20

    def chats(self, users: list[list[str]], system: str, **options: Any) -> list[tuple[list[Message], Any]]:
        """All users talk at once, each through their own turns. Gives what each request sent, and got."""

        def chat(turns: list[str]) -> Iterator[tuple[list[Message], Any]]:
            messages = [{"role": "system", "content": system}]
            for turn in turns:
                messages = [*messages, {"role": "user", "content": turn}]
                reply = self.client.chat.completions.create(
                    model=self.model, messages=messages, temperature=0, **options
                )
                yield messages, reply
                messages = [*messages, {"role": "assistant", "content": reply.choices[0].message.content}]

        with ThreadPoolExecutor(len(users)) as pool:
            return [each for own in pool.map(list, map(chat, users)) for each in own]


@contextmanager
def started(command: str, programs: Path, **variables: str) -> Iterator[Server]:
    """Only its address is added to the command. Its program is in the folder `programs`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program, *arguments = shlex.split(command, comments=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [programs / program, *arguments, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            while not (model := _served_model(client)):
                assert process.poll() is None, Path(log.name).read_text(errors="replace")[-6000:]
                time.sleep(0.5)
            yield Server(client, model, process, Path(log.name))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _served_model(client: openai.OpenAI) -> str | None:
    with suppress(openai.APIError):
        return client.models.list().data[0].id
    return None
