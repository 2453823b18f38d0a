"""Drive the converter and the quantiser of the user's own llama.cpp, and check what they wrote. No torch."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.common.progress import say
from surgery.errors import SurgeryError
from surgery.exporting.gguf_file import Metadata, encoded, read_metadata, rewrite

CONVERTER, QUANTISER, TOKENISER = "convert_hf_to_gguf.py", "llama-quantize", "llama-tokenize"
UNQUANTISED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
HOW_TO_GET = (
    "Get it with: git clone https://github.com/ggml-org/llama.cpp && cd llama.cpp && cmake -B build && "
    "cmake --build build && pip install sentencepiece. Then name that folder with --llama-cpp."
)


@dataclass(frozen=True)
class LlamaCpp:
    programs: dict[str, Path]

    @classmethod
    def find(cls, folder: str | None, quant: str) -> "LlamaCpp":
        """In `folder` or $LLAMA_CPP, and then on the PATH."""
        root = folder or os.environ.get("LLAMA_CPP")
        places = [Path(root, inner).expanduser() for inner in ("", "bin", "build/bin")] if root else []
        path, programs = os.pathsep.join([*map(str, places), *os.get_exec_path()]), {}
        for name in (CONVERTER, TOKENISER, *[QUANTISER] * (quant not in UNQUANTISED.values())):
            if (found := shutil.which(name, os.F_OK, path)) is None:
                raise SurgeryError(f"--gguf needs llama.cpp, and its {name} was not found. {HOW_TO_GET}")
            programs[name] = Path(found)
        if QUANTISER in programs:
            usage = subprocess.run([programs[QUANTISER], "--help"], capture_output=True, text=True).stdout
            known = re.findall(r"^ *\d+ +or +(\w+)", usage, re.MULTILINE)
            if known and quant not in known:
                raise SurgeryError(
                    f"{QUANTISER} has no type {quant}. Choose --quant from {', '.join(known)}."
                )
        return cls(programs)

    def convert(
        self,
        checkpoint: Path,
        dtype: str,
        corrected: Callable[[Metadata], Metadata],
        flags: tuple[str, ...],
        quant: str,
        output: Path,
        scratch: Path,
    ) -> None:
        whole = scratch / "whole.gguf" if QUANTISER in self.programs else output
        kind = UNQUANTISED[dtype] if QUANTISER in self.programs else quant
        say("Converting to GGUF...")
        # It would otherwise name the model after the scratch folder.
        self._run(
            CONVERTER,
            checkpoint,
            "--outfile",
            whole,
            "--outtype",
            kind.lower(),
            f"--model-name={output.stem}",
            *(flag for flag in flags if flag in self.programs[CONVERTER].read_text("utf-8")),
        )
        if (metadata := corrected(written := read_metadata(whole))) != written:
            rewrite(whole, draft := whole.with_suffix(".corrected"), metadata)
            draft.replace(whole)
        if whole != output:
            say(f"Quantising to {quant}...")
            self._run(QUANTISER, whole, output, quant)

    def check(self, gguf: Path, tokenizer: Any, texts: list[str]) -> None:
        template = tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        if template and read_metadata(gguf).get("tokenizer.chat_template") != encoded(template):
            raise SurgeryError(
                "llama.cpp's converter lost or changed the chat template. Nothing was written."
            )
        for text in texts:
            flags = "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"
            theirs = json.loads(self._run(TOKENISER, "-m", gguf, *flags, text=text).splitlines()[-1])
            if theirs != (ours := tokenizer(text, add_special_tokens=False).input_ids):
                raise SurgeryError(
                    f"llama.cpp reads {text[:60]!r} as {theirs[:40]}, where the model expects {ours[:40]}. "
                    "Nothing was written. Try a later llama.cpp."
                )

    def _run(self, name: str, *arguments: str | Path, text: str = "") -> str:
        command = [*[sys.executable] * (name == CONVERTER), self.programs[name], *arguments]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            ending = "\n".join(done.stderr.strip().splitlines()[-8:])
            raise SurgeryError(
                f"llama.cpp's {name} failed, and nothing was written. Is it older than the build that "
                f"docs/serving.md names? It ended:\n{ending}"
            )
        return done.stdout
