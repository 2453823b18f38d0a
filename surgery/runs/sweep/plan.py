"""Plan a sweep's points from the config alone, so that a refusal comes before any work. No torch."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.architecture.cache_size import SERVED_IN
from surgery.architecture.cache_types import FP8
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.common.progress import say
from surgery.conversion.planning import checked_request
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.plans.request import Request
from surgery.plans.wording import labels, other_kind
from surgery.provenance.job import Job
from surgery.provenance.public import for_report
from surgery.reporting.commands import command
from surgery.runs.sweep.defaults import default_points
from surgery.runs.sweep.recipe import SweepRecipe
from surgery.settings.convert import CALIBRATED_SHAPE_KEYS, CALIBRATION_KEYS, WIDENING_KEYS, ConvertSettings
from surgery.settings.measuring import EvalSettings, SweepSettings
from surgery.settings.recipe import Recipe
from surgery.settings.uptrain import UptrainSettings
from surgery.training.plan import plan_training

# The settings that a point's label states, and those that its name leaves out.
LABELLED_KEYS = {*CALIBRATED_SHAPE_KEYS, *WIDENING_KEYS, "groups", "keep", "method", "rope_dim", "window"}
UNNAMED_KEYS = {"data", "text_field", "device"}


@dataclass(frozen=True)
class Candidate:
    name: str
    request: Request  # with stand-ins for any layers that are yet to be chosen

    @property
    def settings(self) -> ConvertSettings:
        return self.request.settings


@dataclass(frozen=True)
class SweepJob:
    source: Source
    candidates: list[Candidate]
    training: UptrainSettings | None  # of every point
    scoring: EvalSettings
    settings: SweepSettings
    context: int
    output: Output
    for_others: bool = False  # whether its commands leave out local paths

    @property
    def scores_fp8(self) -> bool:
        return self.settings.fp8 and not self.source.architecture.family.encoder_decoder

    def recipe(self, candidate: Candidate, output: Path) -> Recipe:
        stages: list[dict[str, Any]] = [{"convert": candidate.settings}]
        if self.training:
            stages.append({"uptrain": self.training})
        return Recipe.build({"model": self.source.name, "output": output, "stages": stages})

    def folder_name(self, candidate: Candidate) -> str:
        words = "".join(letter if letter.isalnum() else " " for letter in candidate.name).split()
        return "-".join([Path(self.source.name).name, *words]).lower()[:200]

    def kept(self, candidate: Candidate) -> Path | None:
        folder = self.settings.keep_models
        return Path(folder, self.folder_name(candidate)).expanduser() if folder else None

    def command(self, candidate: Candidate) -> str:
        name = self.folder_name(candidate)
        start = f"{name}-start" if self.training else name
        given = {"model": self.source.name, "convert": candidate.settings.recorded()}
        given["uptrain"] = self.training.model_dump() if self.training else {}
        shown: Any = for_report(given) if self.for_others else given
        commands = [command("convert", shown["model"], shown["convert"], start)]
        if self.training:
            commands.append(command("uptrain", start, shown["uptrain"], name))
        return " && ".join(commands)


def plan_sweep(flags: dict[str, Any]) -> SweepJob:
    """`flags` are the arguments of the verb, which win over its recipe."""
    settings = SweepSettings.from_arguments(flags)
    recipe = SweepRecipe.load(flags["recipe"]) if flags["recipe"] else SweepRecipe.build({})
    source = Source.locate(flags["model"] or recipe.model or ".")
    if converted := other_kind(source.architecture):
        raise SurgeryError(f"{source.name} has {converted} layers already. Sweep its source.")
    path = (
        flags["output"] or recipe.output or default_output(source.folder, f"{Path(source.name).name}-sweep")
    )
    output = Output.for_report(path, source.folder, flags["overwrite"], continues="sweep")
    if settings.keep_models and Path(settings.keep_models).expanduser().resolve().is_relative_to(output.path):
        raise SurgeryError(f"Each run replaces {output.path}, so give --keep-models a folder outside it.")

    training = recipe.uptrain or (UptrainSettings.build({}) if flags["uptrain_tokens"] else None)
    if training:
        inherited = {key: value for key, value in recipe.convert.items() if key in ("data", "text_field")}
        training = UptrainSettings.build(inherited | training.model_dump(exclude_unset=True))
        teacher = training.teacher or source.name  # a source that is itself an output has an older one
        training = training.override(**flags | {"tokens": flags["uptrain_tokens"], "teacher": teacher})
    scoring = recipe.eval.override(
        **flags | {"data": flags["eval_data"], "baseline": source.name, "record": False, "max_time": None}
    )
    if scoring.cache_dtype:
        raise SurgeryError("A sweep scores every point with and without an FP8 cache. Leave out cache_dtype.")
    context = source.architecture.context(scoring.context)
    # The limits choose a point, and shape none.
    flags = flags | {"context": scoring.context, "max_kl": None, "max_cache": None}
    scoring = scoring.override(context=context)
    job = SweepJob(
        source, _candidates(source, recipe, flags, settings), training, scoring, settings, context, output
    )
    for candidate in job.candidates:
        if training:
            model = replace(source, architecture=candidate.request.converted)
            plan_training(Job(model, output), Source.locate(str(training.teacher)), training)
    return job


def _candidates(
    source: Source, recipe: SweepRecipe, flags: dict[str, Any], budget: SweepSettings
) -> list[Candidate]:
    model, named = source.architecture, recipe.named_points()
    shared = ConvertSettings.build(recipe.convert).override(**flags)
    found: dict[str, Candidate] = {}
    refusals = []
    for point in named or default_points(model, ENGINES[shared.engine], budget.max_cache):
        settings = ConvertSettings.build(recipe.convert | point).override(**flags)
        if not settings.calibrates:
            settings = ConvertSettings.build(settings.model_dump(exclude=CALIBRATION_KEYS))
        try:
            request = checked_request(model, settings)
        except SurgeryError as error:
            if named:
                raise SurgeryError(
                    f"The point {json.dumps(point, default=str)} cannot be made. {error}"
                ) from error
            refusals.append(f"Leaving out {_name(settings, point)}: {error}")
            continue
        if not named and (
            reason := _needless(request, budget, bool(recipe.uptrain or flags["uptrain_tokens"]))
        ):
            refusals.append(f"Leaving out {_name(settings, point)}: {reason}")
            continue
        # Flags may have made two points the same.
        candidate = Candidate(_name(request.settings, point), request)
        found.setdefault(json.dumps(request.settings.recorded()), candidate)
    if not found:
        raise SurgeryError("\n".join([f"No conversion suits {source.name}.", *refusals[-3:]]))
    for refusal in refusals:
        say(refusal)
    return _with_unique_names(list(found.values()))


def _needless(request: Request, budget: SweepSettings, trains: bool) -> str | None:
    """Why a default point is not worth making."""
    model, settings = request.source, request.settings
    if not (settings.calibrates or trains or model.family.encoder_decoder):
        return "without training, pooling ruins a model."
    rounding = FP8.share(model.head_dim) if budget.fp8 and not model.family.encoder_decoder else 1
    held = request.converted.cache_size(SERVED_IN).scaled(rounding).at(request.context)
    share = held / model.cache_size(SERVED_IN).at(request.context)
    return f"it keeps at least {share:.0%} of the cache." if share > (budget.max_cache or math.inf) else None


def _name(settings: ConvertSettings, point: dict[str, Any]) -> str:
    """Its method and size, then whatever else sets it apart. Never a path."""
    parts = labels(settings)
    others = {key: getattr(settings, key) for key in point if key not in LABELLED_KEYS | UNNAMED_KEYS}
    for key, value in others.items():
        words = key.replace("_", " ")
        parts.append(words if value is True else f"no {words}" if value is False else f"{words} {value}")
    return ", ".join(parts)


def _with_unique_names(candidates: list[Candidate]) -> list[Candidate]:
    totals, seen, named = Counter(each.name for each in candidates), Counter[str](), []
    for each in candidates:
        seen[each.name] += 1
        named.append(
            replace(each, name=f"{each.name} ({seen[each.name]})") if totals[each.name] > 1 else each
        )
    return named
