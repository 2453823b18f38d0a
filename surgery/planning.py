"""Settle a conversion from the config alone, so that a refusal precedes any download. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.architecture import Architecture
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError
from surgery.recipe import Recipe
from surgery.settings import ConvertSettings

DEFAULT_TOKENS = 65_536
DEFAULT_SEQ_LEN = 2048
# A default window shrinks, but not below SHORTEST_WINDOW, until the text makes this many.
FEWEST_WINDOWS = 16
SHORTEST_WINDOW = 16


@dataclass(frozen=True)
class Plan:
    source: Source
    converted: Architecture
    settings: ConvertSettings  # with `groups` worked out
    output: Output
    recipe: dict[str, Any]  # resolved, as surgery.json records it
    resume: bool


def plan_conversion(recipe: Recipe, overwrite: bool, resume: bool = False) -> Plan:
    source, settings = Source.locate(recipe.model or "."), recipe.stages[0].convert
    assert settings is not None
    groups = _choose_groups(source.architecture, settings)
    settings = settings.override(groups=groups)
    if settings.calibrates:
        text_shape(source.architecture, settings)
    name = "-".join([Path(source.name).name, "mqa" if groups == 1 else f"gqa{groups}"])
    name += "" if settings.method == "mean" else f"-{settings.method}"
    name += "-uptrained" if any(stage.uptrain for stage in recipe.stages) else ""
    output = Output.choose(recipe.output or default_output(source.folder, name), source.folder, overwrite)
    resolved = recipe.recorded()
    resolved["stages"][0] = {"convert": settings.recorded()}
    return Plan(source, source.architecture.grouped(groups), settings, output, resolved, resume)


def default_window(tokens: int) -> int:
    return min(DEFAULT_SEQ_LEN, max(SHORTEST_WINDOW, tokens // FEWEST_WINDOWS))


def text_shape(architecture: Architecture, settings: ConvertSettings) -> tuple[int, int]:
    """How many windows to calibrate on, and their length."""
    tokens = settings.tokens or max(DEFAULT_TOKENS, 2 * (settings.seq_len or 0))
    length = architecture.window_length(settings.seq_len, default_window(tokens))
    if tokens < 2 * length:
        raise SurgeryError(
            f"--tokens {tokens} is less than two windows of {length:,}: one to fit on and one to keep aside. "
            "Raise --tokens or lower --seq-len."
        )
    return tokens // length, length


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
