"""The settings of `export` and `push`. No torch."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from surgery.settings.base import Flag, Settings
from surgery.settings.fields import Device


class ExportSettings(Settings):
    gguf: Annotated[bool, Flag("Write a file for llama.cpp.")] = False
    quant: Annotated[
        str | None, Field(pattern=r"^\w+$"), Flag("That file's type, as Q4_K_M.", "TYPE", "the model's dtype")
    ] = None
    llama_cpp: Annotated[str | None, Flag("A built clone.", "DIR", "$LLAMA_CPP, then the PATH")] = None
    device: Device = "auto"

    @model_validator(mode="after")
    def _only_with_gguf(self) -> Self:
        if not self.gguf and (self.quant or self.llama_cpp):
            raise ValueError("--quant and --llama-cpp describe a GGUF file. Give --gguf too.")
        return self


class PushSettings(Settings):
    repo_id: Annotated[str | None, Flag("End by pushing the result to this repo.", "OWNER/NAME")] = None
    private: Annotated[bool, Flag("Make a private repo, and stop if it is already public.")] = False
    revision: Annotated[str, Field(min_length=1), Flag("Made if it is new.", "BRANCH")] = "main"
