"""Drive the converter and the quantiser of the user's own llama.cpp, and check what they wrote."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.common.disk import replacing
from surgery.common.progress import say
from surgery.engines.llama_cpp import UNQUANTISED
from surgery.errors import SurgeryError
from surgery.exporting.check import AWKWARD_TEXT
from surgery.exporting.gguf_file import encoded, metadata_of, rewrite
from surgery.exporting.targets.base import ExportTarget

CONVERTER, QUANTISER, TOKENISER = "convert_hf_to_gguf.py", "llama-quantize", "llama-tokenize"
HOW_TO_GET = (
    "Get it with: git clone https://github.com/ggml-org/llama.cpp && cd llama.cpp && cmake -B build && "
    "cmake --build build && pip install sentencepiece. Then name that folder with --llama-cpp."
)


@dataclass(frozen=True)
class LlamaCppTools:
    programs: dict[str, Path]

    @classmethod
    def find(cls, folder: str | None, quant: str) -> "LlamaCppTools":
        """In `folder` or $LLAMA_CPP, and then on the PATH."""
        root = folder or os.environ.get("LLAMA_CPP")
        places = [Path(root, inner).expanduser() for inner in ("", "bin", "build/bin")] if root else []
        path, programs = os.pathsep.join([*map(str, places), *os.get_exec_path()]), {}
        for name in (
            [CONVERTER, TOKENISER] if quant in UNQUANTISED.values() else [CONVERTER, TOKENISER, QUANTISER]
        ):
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
        self, checkpoint: Path, source: Source, target: type[ExportTarget], quant: str, output: Path
    ) -> None:
        """`checkpoint` is the stock form of `source`."""
        model, tokenizer, quantises = source.architecture, load_tokenizer(source), QUANTISER in self.programs
        whole = output.with_suffix(".whole") if quantises else output
        kind = UNQUANTISED[model.dtype] if quantises else quant
        say("Converting to GGUF...")
        # It would otherwise name the model after the scratch folder.
        flags = "--outtype", kind.lower(), f"--model-name={output.stem}", *target.converter_flags
        self._run(CONVERTER, checkpoint, "--outfile", whole, *flags)
        written = metadata_of(file := GGUFReader(whole))
        template = tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        if template and written.get("tokenizer.chat_template") != encoded(template):
            raise SurgeryError(
                "llama.cpp's converter lost or changed the chat template. Nothing was written."
            )
        if (metadata := target.corrected_gguf(model, written)) != written:
            with replacing(whole) as draft:
                rewrite(file, draft, metadata)
        if quantises:
            say(f"Quantising to {quant}...")
            self._run(QUANTISER, whole, output, quant)
            whole.unlink()
        self._check_tokens(output, tokenizer)

    def _check_tokens(self, gguf: Path, tokenizer: Any) -> None:
        texts, turn = [AWKWARD_TEXT], {"role": "user", "content": "Hello, is anyone there?"}
        if tokenizer.chat_template:
            texts.append(tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True))
        for text in texts:
            flags = "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"
            theirs = json.loads(self._run(TOKENISER, "-m", gguf, *flags, text=text).splitlines()[-1])
            if theirs != (ours := tokenizer(text, add_special_tokens=False).input_ids):
                raise SurgeryError(
                    f"llama.cpp reads {text[:60]!r} as {theirs[:40]}, where the model expects {ours[:40]}. "
                    "Nothing was written. Try a later llama.cpp."
                )

    def _run(self, name: str, *arguments: str | Path, text: str = "") -> str:
        interpreter = [sys.executable] if name == CONVERTER else []
        command = [*interpreter, self.programs[name], *arguments]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            ending = "\n".join(done.stderr.strip().splitlines()[-8:])
            raise SurgeryError(
                f"llama.cpp's {name} failed, and nothing was written. Is it older than the build that "
                f"docs/serving.md names? It ended:\n{ending}"
            )
        return done.stdout
