"""Plan a conversion from the config alone, so that a refusal comes before any download. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.architecture.model import Architecture
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.planner.menu import Menu
from surgery.provenance.inputs import Inputs
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import plan_groups, plan_text
from surgery.settings.recipe import Recipe
from surgery.transforms.registry import ShapePlan, asked_for, plan_shapes


@dataclass(frozen=True)
class Plan:
    source: Source
    shapes: ShapePlan
    output: Output
    recipe: dict[str, Any]  # resolved, as surgery.json records it
    resume: bool
    inputs: Callable[[], Inputs] | None = None  # recorded, where its output may be reused

    @property
    def converted(self) -> Architecture:
        return self.shapes.converted

    @property
    def settings(self) -> ConvertSettings:
        return self.shapes.settings


def plan_conversion(recipe: Recipe, overwrite: bool, resume: bool = False) -> Plan:
    """Of a recipe's first stage."""
    source, settings = Source.locate(recipe.model or "."), recipe.stages[0].convert
    assert settings is not None
    shapes = plan_for_engine(source.architecture, settings)
    settings = shapes.settings
    parts = [transform.folder_name(settings, shapes.converted) for transform in asked_for(settings)]
    parts += [str(settings.method)] * (settings.method != settings.default_method)
    parts += ["uptrained"] * any(stage.uptrain for stage in recipe.stages)
    name = "-".join([Path(source.name).name, *parts])
    output = Output.choose(recipe.output or default_output(source.folder, name), source.folder, overwrite)
    resolved = recipe.recorded()
    resolved["stages"][0] = {"convert": settings.recorded()}
    return Plan(source, shapes, output, resolved, resume)


def plan_for_engine(source: Architecture, settings: ConvertSettings) -> ShapePlan:
    """`plan_shapes`, which also refuses what the engine of --for would not load."""
    shapes = plan_shapes(source, settings)
    if settings.has_budget:  # until the planner has run, any plan within the budget stands in
        layers = plan_text(plan_groups(Menu(source, settings).provisional()))
        return replace(plan_shapes(source, settings.override(layers=layers)), settings=shapes.settings)
    if settings.engine:
        from surgery.exporting.engines import require_engine  # imports torch

        require_engine(shapes.converted, settings.engine, shapes.layers_known)
    return shapes
