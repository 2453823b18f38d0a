"""The state file of an unfinished run. It is replaced last, so it never names a partial save. No torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from surgery.common.disk import replacing
from surgery.common.json_yaml import read_json, write_json
from surgery.common.progress import say
from surgery.errors import SurgeryError, first_line
from surgery.provenance.inputs import Inputs, differences

State = TypeVar("State")
Value = TypeVar("Value")
FIT_STATE, TRAINING_STATE = "state.json", "training.json"
KEEP_IT = "Restore that to go on with it, give another -o to keep it, or use --overwrite alone to discard it."


class UnusableWork(SurgeryError):
    """Saved work that is damaged, or that another command left."""


def going_on(attempt: Callable[[], Value], may_discard: bool, discard: Callable[[], None]) -> Value:
    """`attempt` goes on from any saved work. It is made again without that, if need be and if allowed."""
    try:
        return attempt()
    except UnusableWork:
        if not may_discard:
            raise
    say("The saved work does not suit this command, so --overwrite starts again.")
    discard()
    return attempt()


@dataclass(frozen=True)
class StateFile(Generic[State]):
    path: Path
    format_version: int
    kind: type[State]  # a dataclass, whose fields are the file's other keys
    inputs: Inputs  # whatever must be the same for saved work to belong to this run

    def read(self, migrate: Callable[[dict[str, Any]], dict[str, Any]]) -> State:
        try:
            saved = read_json(self.path)
        except SurgeryError as error:
            raise self.damaged(error) from error
        try:
            if saved["format_version"] > self.format_version:
                raise SurgeryError(
                    f"{self.path.parent} was saved by a later version. Upgrade surgery to resume it."
                )
            saved = migrate(saved)
            if changes := differences(saved["identity"], self.inputs):
                raise UnusableWork(
                    f"The unfinished run in {self.path.parent} differs in {changes}. {KEEP_IT}"
                )
            return TypeAdapter(self.kind).validate_python(saved)
        except (KeyError, TypeError, ValueError) as error:
            raise self.damaged(error) from error

    def write(self, state: State) -> None:
        fields = TypeAdapter(self.kind).dump_python(state)
        with replacing(self.path) as draft:
            write_json(draft, {"format_version": self.format_version, "identity": self.inputs, **fields})

    def damaged(self, cause: Exception) -> UnusableWork:
        return UnusableWork(
            f"The unfinished run in {self.path.parent} is damaged ({first_line(cause)}). "
            "To start again, use --overwrite alone."
        )


def noted_runtimes(earlier: list[str], now: str, done: str, resume: bool) -> list[str]:
    """The devices and dtypes of a run so far, ending with this one. They may change only with --resume."""
    if earlier[-1:] == [now]:
        return earlier
    if earlier and not resume:
        raise UnusableWork(
            f"This would run on {now}, and {done} ran on {earlier[-1]}. Add --resume to go on."
        )
    if earlier:
        say(f"Warning: {done} ran on {earlier[-1]}, and the rest will run on {now}.")
    return [*earlier, now]
