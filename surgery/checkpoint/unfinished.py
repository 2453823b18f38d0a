"""The state file of an unfinished run. It is replaced last, so it never names a partial save."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.checkpoint.output import sync
from surgery.common.json_yaml import read_json, write_json
from surgery.common.progress import say
from surgery.errors import SurgeryError

# How data becomes tokens. A resumed run keeps the format that it began with.
TEXT_FORMAT = 2
KEEP_IT = "Restore that to resume it, or give another -o to start a new run and keep this one."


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


def differences(saved: dict[str, Any], current: dict[str, Any]) -> str:
    """Empty if saved work belongs to the current run. This is the one rule for reuse."""
    changed = (key for key in saved | current if saved.get(key) != current.get(key))
    return "; ".join(f"{key} (was {saved.get(key)}, is {current.get(key)})" for key in changed)


def require_same(saved: dict[str, Any], current: dict[str, Any], folder: Path) -> None:
    if changes := differences(saved, current):
        raise SurgeryError(f"The unfinished run in {folder} differs in {changes}. {KEEP_IT}")


def noted_runtimes(state: dict[str, Any], now: str, done: str) -> list[str]:
    """The devices and dtypes of a run so far, ending with this one. They may change, and that is said."""
    earlier = list(state.get("runtimes", []))
    if earlier and earlier[-1] != now:
        say(f"Warning: {done} ran on {earlier[-1]}, and the rest will run on {now}.")
    return earlier + [now] * (earlier[-1:] != [now])
