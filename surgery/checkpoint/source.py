"""A checkpoint of a supported family, with its architecture. No torch."""

from dataclasses import dataclass
from pathlib import Path

from surgery.architecture.model import Architecture
from surgery.architecture.supported import has_own_code
from surgery.checkpoint.files import MERGE_FIRST, Checkpoint


@dataclass(frozen=True)
class Source(Checkpoint):
    """A checkpoint of a supported family."""

    architecture: Architecture

    @classmethod
    def locate(cls, model: str | Path, revision: str | None = None) -> "Source":
        return cls.of(Checkpoint.locate(model, revision))

    @classmethod
    def of(cls, files: Checkpoint) -> "Source":
        architecture = Architecture.read(files.name, files.config)
        return cls(files.name, files.folder, files.revision, files.config, architecture)

    @property
    def vocabulary_size(self) -> int:
        """The rows of its embedding. transformers' defaults are at least as large as their tokenizers."""
        return self.architecture.setting("vocab_size") or 2**31

    @property
    def warnings(self) -> list[str]:
        family, warnings = self.architecture.family, []
        if has_own_code(self.config, family):
            warnings.append(
                f"{self.name} is read as stock {family.title}. Its own code is not run or copied."
            )
        if self.architecture.has_draft_layers:
            warnings.append(f"Any layers that {self.name} has for speculative decoding are left out.")
        if self.has_adapter:
            warnings.append(f"The LoRA adapter in {self.name} is left out. Do you want it? {MERGE_FIRST}")
        return warnings
