"""Work out a conversion from the config alone, so that a refusal comes before any download. No torch."""

from dataclasses import dataclass, replace
from pathlib import Path

from surgery.architecture.model import Architecture
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.engines.registry import ENGINES
from surgery.planner.allocation import Costs, best_within
from surgery.planner.menu import Menu
from surgery.plans.request import Request, resolve
from surgery.plans.wording import folder_name
from surgery.provenance import places
from surgery.provenance.job import Job
from surgery.settings.convert import ConvertSettings
from surgery.settings.recipe import Recipe
from surgery.text.spec import TextSpec


@dataclass(frozen=True)
class ConvertJob(Job):
    request: Request

    @property
    def converted(self) -> Architecture:
        return self.request.converted

    @property
    def settings(self) -> ConvertSettings:
        return self.request.settings


def plan_conversion(
    recipe: Recipe, overwrite: bool, resume: bool = False, closes: bool = False
) -> ConvertJob:
    """Of a recipe's first stage."""
    source, settings = source_of(recipe), recipe.stages[0].convert
    assert settings is not None
    request = checked_request(source.architecture, settings)
    name = f"{Path(source.name).name}-{folder_name(request.settings, request.converted)}"
    if any(stage.uptrain for stage in recipe.stages):
        name += "-uptrained"
    path = recipe.output or default_output(source.folder, name)
    output = Output.choose(path, source.folder, overwrite, closes, resume)
    resolved = recipe.recorded()
    resolved["stages"][0] = {"convert": request.settings.recorded()}
    return ConvertJob(
        source, output, request, recipe=resolved, resume=resume, may_discard=overwrite and not resume
    )


def source_of(recipe: Recipe) -> Source:
    return Source.of(places.find(recipe.model or ".", recipe.revision, recipe.fingerprint))


def checked_request(source: Architecture, settings: ConvertSettings) -> Request:
    """It also refuses impossible lengths and budgets, and what the engine of --for would not load."""
    request = resolve(source, settings)
    if settings.calibrates:
        TextSpec.for_fit(source, settings)
    if settings.has_budget:  # until the search has run, any choice within the budget stands in
        (menu := Menu.of(request)).require_reachable()
        even = Costs({(layer, head): head + layer % 2 / 2 + 1 for layer, head in menu.units})
        choice = best_within(menu, even, min(menu.budget, menu.whole - 1))
        assert choice is not None
        request = replace(request, converted=source.with_shapes(choice.changes(menu)))
    ENGINES[settings.engine].require(request.converted, layers_known=not request.candidates)
    request.engine.require_cache(request.converted, settings.cache)
    return request
