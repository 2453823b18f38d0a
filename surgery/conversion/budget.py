"""Turn a budget into a plan of shapes, and save that as a recipe."""

from dataclasses import replace
from pathlib import Path

import torch
import yaml

from surgery.calibration.driver import open_activations
from surgery.common.progress import say
from surgery.common.runtime import Runtime, memory_advice
from surgery.conversion.planning import Plan, plan_for_engine
from surgery.planner.choice import choose_plan
from surgery.planner.rounds import Rounds
from surgery.provenance.record import describe_source
from surgery.results.planning import Planning
from surgery.settings.layer_specs import plan_groups, plan_text
from surgery.settings.recipe import FORMAT_VERSION as RECIPE_FORMAT
from surgery.text.batches import CalibrationText
from surgery.text.fitting import choose_text, search_text
from surgery.text.spec import context_of

PLAN_RECIPE = "plan.yaml"


@torch.no_grad()
@memory_advice("Lower --context or choose another --device. Finished measurements are kept.")
def with_planned_shapes(
    plan: Plan, scratch: Path, text: CalibrationText | None
) -> tuple[Plan, CalibrationText, Planning]:
    source, settings = plan.source, plan.settings
    runtime = Runtime.choose(settings.device, settings.dtype)
    text = text or choose_text(source, settings, runtime)
    activations = open_activations(scratch, runtime)
    planning = choose_plan(
        Rounds(source, search_text(source, settings, text), activations, runtime), settings
    )
    for note in planning.notes:
        say(note)
    layers = plan_text(plan_groups(planning.entries))
    say(f"The plan keeps {planning.cache_share:.1%} of the cache. {layers}")
    return (
        replace(plan, shapes=plan_for_engine(source.architecture, settings.override(layers=layers))),
        text,
        planning,
    )


def write_recipe(plan: Plan, planning: Planning, folder: Path) -> None:
    """It makes the same model with no planning."""
    settings, context = plan.settings, context_of(plan.source.architecture, plan.settings)
    converting = settings.model_dump(exclude_defaults=True, exclude={"method", "device", "dtype", "max_time"})
    scoring = {"quick": True} | ({"cache_dtype": settings.cache_dtype} if settings.cache_dtype else {})
    recipe = {
        "format_version": RECIPE_FORMAT,
        "description": f"A plan with {planning.cache_share:.1%} of the cache at {context:,} tokens.",
        "model": describe_source(plan.source)["model"],
        "stages": [
            {"convert": converting | {"layers": plan_groups(planning.entries), "context": context}},
            {"eval": scoring},
        ],
    }
    (folder / PLAN_RECIPE).write_text(
        yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), encoding="utf-8"
    )
