"""Settle a conversion from the config alone, so that a refusal precedes any download. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.architecture import Architecture
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError
from surgery.recipe import ConvertSettings, Recipe


@dataclass(frozen=True)
class Plan:
    source: Source
    converted: Architecture
    settings: ConvertSettings  # with `groups` worked out
    output: Output
    recipe: dict[str, Any]  # resolved, as surgery.json records it


def plan_conversion(recipe: Recipe, overwrite: bool) -> Plan:
    source = Source.locate(recipe.model or ".")
    settings = recipe.stages[0].convert
    assert settings is not None
    groups = _choose_groups(source.architecture, settings)
    settings = settings.override(groups=groups)
    name = "-".join([Path(source.name).name, "mqa" if groups == 1 else f"gqa{groups}"])
    name += "" if settings.method == "mean" else f"-{settings.method}"
    output = Output.choose(recipe.output or default_output(source.folder, name), source.folder, overwrite)
    resolved = recipe.model_dump(exclude_none=True, exclude={"output"})
    resolved["stages"][0] = {"convert": settings.model_dump(exclude_none=True)}
    return Plan(source, source.architecture.grouped(groups), settings, output, resolved)


def _choose_groups(architecture: Architecture, settings: ConvertSettings) -> int:
    if settings.keep is not None:
        most = settings.keep * architecture.kv_heads
        groups = max((g for g in architecture.valid_groups if g <= most), default=1)
    elif settings.groups is not None:
        groups = settings.groups
    else:
        architecture.check_groups(1)
        choices = ", ".join(map(str, architecture.valid_groups))
        raise SurgeryError(f"Say how many K/V heads {architecture.name} should keep: --groups {choices}.")
    architecture.check_groups(groups)
    return groups
