"""The base of each stage's settings, which flags, keyword arguments and YAML files all build. No torch."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from surgery.errors import SurgeryError


@dataclass(frozen=True)
class Flag:
    """Annotates a setting. Its option in every command that takes it is made from this."""

    help: str
    metavar: str | None = None
    default: str | None = None  # as --help words it, if the setting's own default does not say enough
    aliases: tuple[str, ...] = ()
    repeats: bool = False


def flag_name(key: str) -> str:
    return "--for" if key == "engine" else "--" + key.replace("_", "-")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Keys that are alternatives to each other, so overriding one clears the others.
    alternatives: ClassVar[list[set[str]]] = []

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key {key!r}. {hint}")
        return {key: str(value) if isinstance(value, Path) else value for key, value in given.items()}

    @classmethod
    def build(cls, given: dict[str, Any], where: str = "Invalid settings") -> Self:
        """Validate `given`, in which None means the default."""
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            faults = [_fault(each["loc"], each["msg"]) for each in error.errors()]
            raise SurgeryError(f"{where}: " + "\n  ".join(faults[:5])) from error

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Build from those of a verb's arguments that are settings of this kind."""
        return cls.build({key: arguments[key] for key in cls.model_fields})

    @classmethod
    def flag(cls, key: str) -> Flag:
        return next(each for each in cls.model_fields[key].metadata if isinstance(each, Flag))

    def override(self, **changes: Any) -> Self:
        """Apply those of `changes` that are settings of this kind, and not None."""
        changes = {key: changes[key] for key in type(self).model_fields if changes.get(key) is not None}
        cleared = dict.fromkeys(key for keys in self.alternatives if keys & changes.keys() for key in keys)
        return self.build(dict(self) | cleared | changes)


def _fault(place: tuple[int | str, ...], message: str) -> str:
    message = message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, place))}: {message}" if place else message
