"""The state file of an unfinished run. It is replaced last, so it never names a partial save."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.checkpoint.output import sync
from surgery.common.json_yaml import read_json, write_json
from surgery.errors import SurgeryError

# How data becomes tokens. A resumed run keeps the format that it began with.
TEXT_FORMAT = 2


def text_format(state: Path, resume: bool) -> int:
    """The first release did not state its own."""
    return int(read_json(state).get("text_format", 1)) if resume and state.is_file() else TEXT_FORMAT


@dataclass(frozen=True)
class StateFile:
    path: Path
    format_version: int
    identity: dict[str, Any]  # whatever must be the same for saved work to belong to this run

    def read(self) -> dict[str, Any]:
        state = read_json(self.path)
        if state["format_version"] > self.format_version:
            raise SurgeryError(
                f"{self.path.parent} was saved by a later version. Upgrade surgery to resume it."
            )
        require_same(state["identity"], self.identity, self.path.parent)
        return state

    def write(self, **state: Any) -> None:
        draft = self.path.with_name(f"{self.path.name}.partial")
        write_json(draft, {"format_version": self.format_version, "identity": self.identity, **state})
        sync(draft)
        draft.replace(self.path)

    def damaged(self, cause: Exception, restart: str = "leave out --resume") -> SurgeryError:
        return SurgeryError(
            f"The unfinished run in {self.path.parent} is damaged ({cause}). To start again, {restart}."
        )


def require_same(saved: dict[str, Any], current: dict[str, Any], folder: Path) -> None:
    differences = [
        f"{key} (was {saved.get(key)}, is {current.get(key)})"
        for key in saved | current
        if saved.get(key) != current.get(key)
    ]
    if differences:
        raise SurgeryError(
            f"The unfinished run in {folder} differs in {'; '.join(differences)}. "
            "Repeat its settings, or leave out --resume to start again."
        )


def fingerprint(*causes: Any) -> str:
    """A hash of everything that decides a result."""
    return hashlib.sha256(json.dumps(causes, sort_keys=True, default=str).encode()).hexdigest()[:24]
