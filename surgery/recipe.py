"""The settings of each stage. Flags, keyword arguments and YAML files all build these. No torch."""

import difflib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from surgery.choices import Dtype, Method, StoredDtype
from surgery.errors import SurgeryError
from surgery.units import parse_count

FORMAT_VERSION = 1

Count = Annotated[int, Field(gt=0, strict=True)]
Length = Annotated[int, Field(gt=1, strict=True)]
Tokens = Annotated[
    Count, BeforeValidator(lambda given: parse_count(given) if isinstance(given, str) else given)
]
# The settings of `convert` that only a method which reads text has a use for.
CALIBRATION_KEYS = {"data", "text_field", "tokens", "seq_len", "device", "dtype"}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Keys that say one thing in different ways, so overriding one clears the others.
    alternatives: ClassVar[frozenset[str]] = frozenset()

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
            faults = [
                ": ".join(
                    filter(None, (".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")))
                )
                for e in error.errors()
            ]
            raise SurgeryError(f"{where}: " + "\n  ".join(faults[:5])) from error

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Build from those of a verb's arguments that are settings of this kind."""
        return cls.build({key: arguments[key] for key in cls.model_fields})

    def override(self, **changes: Any) -> Self:
        """Apply those of `changes` that are settings of this kind, and not None."""
        changes = {key: changes[key] for key in type(self).model_fields if changes.get(key) is not None}
        cleared = dict.fromkeys(self.alternatives) if self.alternatives & changes.keys() else {}
        return self.build(dict(self) | cleared | changes)


class InspectSettings(Settings):
    context: Count | None = None
    batch_size: Count = 1
    tensor_parallel: Count = 1
    dtype: StoredDtype | None = None


class ConvertSettings(Settings):
    alternatives = frozenset({"groups", "keep"})

    groups: int | None = Field(None, strict=True)
    keep: float | None = Field(None, gt=0, lt=1)
    method: Method = "mean"
    seed: int = Field(0, ge=0, lt=2**32)
    data: str | None = None
    text_field: str = "text"
    tokens: Tokens | None = None
    seq_len: Length | None = None
    device: str = "auto"
    dtype: Dtype = "auto"

    @property
    def calibrates(self) -> bool:
        return self.method == "fit"

    def recorded(self) -> dict[str, Any]:
        """The settings that decide the result."""
        unused = {"keep"} if self.calibrates else {"keep", *CALIBRATION_KEYS}
        return self.model_dump(exclude_none=True, exclude=unused)

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.groups is not None and self.keep is not None:
            raise ValueError("give groups or keep, not both.")
        return self


class EvalSettings(Settings):
    baseline: str | None = None
    data: str | None = None
    text_field: str = "text"
    seq_len: Length | None = None
    windows: Count | None = None
    batch_size: Count = 1
    speed: bool = True
    prompt: str | None = None
    device: str = "auto"
    dtype: Dtype = "auto"


class Stage(Settings):
    convert: ConvertSettings | None = None
    eval: EvalSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_verb_means_defaults(cls, given: Any) -> Any:
        given = {given: None} if isinstance(given, str) else given
        if isinstance(given, dict):
            if len(given) != 1:
                raise ValueError("a stage is one verb with its settings indented below it.")
            return {verb: {} if settings is None else settings for verb, settings in given.items()}
        return given


class Recipe(Settings):
    format_version: Count = FORMAT_VERSION
    description: str = ""
    model: str | None = None
    output: str | None = None
    stages: list[Stage] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _not_from_the_future(cls, given: dict[str, Any]) -> dict[str, Any]:
        version = given.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"it has format {version}; this version reads up to {FORMAT_VERSION}. Upgrade surgery."
            )
        return given

    @model_validator(mode="after")
    def _converts_once(self) -> Self:
        if [stage.convert is not None for stage in self.stages] != [True] + [False] * (len(self.stages) - 1):
            raise ValueError("stages must be one convert, then any number of evals.")
        return self

    @property
    def conversion(self) -> ConvertSettings:
        assert self.stages[0].convert is not None
        return self.stages[0].convert

    def with_flags(self, flags: dict[str, Any]) -> Self:
        """Each flag goes to every stage with a use for it, but text that is calibrated on is never scored."""
        convert = self.conversion.override(**{key: flags[key] for key in flags.keys() - CALIBRATION_KEYS})
        scored = flags.get("eval_data")
        if convert.calibrates:
            convert = convert.override(**flags)
        else:
            scored = scored or flags.get("data")
        evals = [stage.eval.override(**flags | {"data": scored}) for stage in self.stages if stage.eval]
        stages = [{"convert": convert}, *({"eval": settings} for settings in evals)]
        return self.override(**flags, stages=stages)


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def load_recipe(name: str | Path) -> Recipe:
    shipped = shipped_recipes()
    path = Path(name).expanduser()
    if not path.is_file():
        if str(name) not in shipped:
            raise SurgeryError(
                f"There is no recipe {name}. Give a YAML file, or one of: {', '.join(shipped)}."
            )
        path = shipped[str(name)]
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SurgeryError(f"Recipe {name} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise SurgeryError(
            f"Recipe {name} must be a YAML mapping with a `stages` list. See `surgery recipes`."
        )
    return Recipe.build(content, where=f"Recipe {name}")
