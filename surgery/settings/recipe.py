"""A recipe: the stages to run, as data. No torch."""

from itertools import takewhile
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from surgery.settings.base import Settings, flag_name
from surgery.settings.convert import CALIBRATION_KEYS, ConvertSettings
from surgery.settings.fields import Count
from surgery.settings.measuring import EvalSettings, InspectSettings, SweepSettings
from surgery.settings.publishing import ExportSettings, PushSettings
from surgery.settings.uptrain import UptrainSettings

FORMAT_VERSION = 1
STAGE_SETTINGS = ConvertSettings, UptrainSettings, EvalSettings, PushSettings
VERB_SETTINGS: dict[str, type[Settings]] = {
    "inspect": InspectSettings,
    "convert": ConvertSettings,
    "uptrain": UptrainSettings,
    "eval": EvalSettings,
    "export": ExportSettings,
    "push": PushSettings,
}
_SWEEP_FITS = "engine", "data", "text_field", "tokens", "seq_len", "tune", "seed", "device", "dtype"
_SWEEP_SCORES = (
    key for key in EvalSettings.model_fields if key not in ("baseline", "batch_size", "cache_dtype", "record")
)
# The settings that `run` and `sweep` pass on to their stages.
PASSED_SETTINGS = {
    "run": [*dict.fromkeys(key for kind in STAGE_SETTINGS for key in kind.model_fields), "eval_data"],
    "sweep": [
        *dict.fromkeys([*SweepSettings.model_fields, *_SWEEP_FITS, *_SWEEP_SCORES]),
        "eval_data",
        "uptrain_tokens",
    ],
}


class Stage(Settings):
    convert: ConvertSettings | None = None
    uptrain: UptrainSettings | None = None
    eval: EvalSettings | None = None
    push: PushSettings | None = None

    @property
    def verb(self) -> str:
        return next(verb for verb, settings in self if settings is not None)

    @property
    def settings(self) -> Settings:
        return getattr(self, self.verb)

    @model_validator(mode="before")
    @classmethod
    def _bare_verb_means_defaults(cls, given: Any) -> Any:
        given = {given: None} if isinstance(given, str) else given
        if isinstance(given, dict):
            if len(given) != 1:
                raise ValueError("a stage is one verb with its settings indented below it.")
            return {verb: {} if settings is None else settings for verb, settings in given.items()}
        return given


class Versioned(Settings):
    """What every kind of recipe has."""

    format_version: Count = FORMAT_VERSION
    description: str = ""
    model: str | None = None
    output: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_from_the_future(cls, given: dict[str, Any]) -> dict[str, Any]:
        version = given.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"it has format {version}; this version reads up to {FORMAT_VERSION}. Upgrade surgery."
            )
        return given


class Recipe(Versioned):
    alternatives: ClassVar = [{"model", "revision", "fingerprint"}]

    revision: str | None = None  # of a model on the Hub
    fingerprint: str | None = None  # of a local one, by which it is found if it has moved
    stages: list[Stage] = Field(min_length=1)

    @model_validator(mode="after")
    def _converts_first(self) -> Self:
        if (
            self.stages[0].verb in ("eval", "push")
            or any(stage.convert and not stage.convert.widens for stage in self.stages[1:])
            or any(stage.push for stage in self.stages[:-1])
        ):
            raise ValueError(
                "stages must be one convert or uptrain, then any number of uptrains, evals, "
                "and converts that only widen, and at most one push, at the end."
            )
        return self

    @property
    def closing_evals(self) -> list[Stage]:
        """Those that score the last model."""
        stages = [stage for stage in self.stages if not stage.push]
        return list(takewhile(lambda stage: stage.eval, reversed(stages)))

    def recorded(self) -> dict[str, Any]:
        """As surgery.json records it: without the output or a push."""
        recipe = self.model_dump(exclude_none=True, exclude={"output"})
        return recipe | {"stages": [stage for stage in recipe["stages"] if "push" not in stage]}

    def with_flags(self, flags: dict[str, Any]) -> Self:
        """Give each flag to every stage that has the setting, except that training text is never scored."""
        convert, trains = self.stages[0].convert, any(stage.uptrain for stage in self.stages)
        # --max-kl is a limit for eval, unless the recipe plans by one.
        shaping = flags if convert and convert.max_kl else flags | {"max_kl": None}
        calibrates = convert is not None and convert.override(**shaping).calibrates
        # A budget for training would be far too much to calibrate on.
        withheld = (
            {"tokens", "max_time"} if calibrates and trains else set() if calibrates else CALIBRATION_KEYS
        )
        scored = flags.get("eval_data") or (None if calibrates or trains else flags.get("data"))
        by_verb = {
            "convert": {key: shaping[key] for key in flags.keys() - withheld},
            "uptrain": flags,
            "push": flags,
            "eval": flags | {"data": scored, "batch_size": None},
        }
        wanted = any(map(flags.get, PushSettings.model_fields)) and not self.stages[-1].push
        stages = [
            # The shape flags describe the first conversion, and not a later widening.
            stage if index and stage.convert else {stage.verb: stage.settings.override(**by_verb[stage.verb])}
            for index, stage in enumerate(
                [*self.stages, Stage(push=PushSettings.build({}))] if wanted else self.stages
            )
        ]
        return self.override(**flags, stages=stages)._with_one_context()._with_limits_checked()

    def _with_one_context(self) -> Self:
        """The first stage's context holds for each later one that names none."""
        context = getattr(self.stages[0].settings, "context", None)
        stages = [
            {stage.verb: stage.settings.override(context=getattr(stage.settings, "context", None) or context)}
            for stage in self.stages
        ]
        return self.override(stages=stages)

    def _with_limits_checked(self) -> Self:
        """A budget's limit holds for each eval that names none. Any limit is checked on the last model."""
        budget = self.stages[0].convert or ConvertSettings.build({})
        stages = [
            Stage(eval=stage.eval.override(max_kl=budget.max_kl))
            if stage.eval and stage.eval.max_kl is None
            else stage
            for stage in self.stages
        ]
        limited = [stage for stage in stages if stage.eval and stage.eval.given]
        if budget.max_kl and not limited:
            limited = [Stage(eval=budget.closing_eval())]
        recipe = self.override(stages=stages)
        if limited and not any(stage in limited for stage in recipe.closing_evals):
            stages.insert(len(stages) - 1 if stages[-1].push else len(stages), limited[-1])
        return self.override(stages=stages)

    def unused(self, flags: dict[str, Any]) -> list[str]:
        """The flags that were given for a kind of stage that this recipe lacks."""
        known = {key for kind in STAGE_SETTINGS for key in kind.model_fields}
        used = {key for stage in self.stages for key in type(stage.settings).model_fields}
        return [flag_name(key) for key, value in flags.items() if value is not None and key in known - used]
