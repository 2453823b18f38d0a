"""A sweep's recipe: the conversions to try, as data. No torch."""

import math
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from surgery.common.json_yaml import read_yaml
from surgery.errors import SurgeryError
from surgery.provenance import migrations
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import EvalSettings
from surgery.settings.recipe import Versioned
from surgery.settings.uptrain import UptrainSettings

MOST_POINTS = 1000

Grids = Annotated[
    list[dict[str, Any]], BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)
]


class SweepRecipe(Versioned):
    points: list[dict[str, Any]] = Field(default_factory=list)
    grid: Grids = Field(default_factory=list)  # in each, a list is an axis
    convert: dict[str, Any] = Field(default_factory=dict)  # for every point that does not say otherwise
    uptrain: UptrainSettings | None = None
    eval: EvalSettings = EvalSettings.build({})

    @model_validator(mode="before")
    @classmethod
    def _not_for_run(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "stages" in given:
            raise ValueError(
                "it has stages, so it is for `surgery run`. A sweep's recipe has points or a grid."
            )
        return given

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        sizes = [math.prod(map(len, _axes(grid))) for grid in self.grid]
        if 0 in sizes:
            raise ValueError("a grid has an empty list, and so no points.")
        if len(self.points) + sum(sizes) > MOST_POINTS:
            raise ValueError(f"it has more than the limit of {MOST_POINTS:,} points.")
        return self

    @classmethod
    def load(cls, path: str | Path) -> "SweepRecipe":
        content = read_yaml(Path(path).expanduser())
        if not isinstance(content, dict):
            raise SurgeryError(f"Recipe {path} must be a YAML mapping with `points` or a `grid`.")
        bare: dict[str, Any] = {"uptrain": {}} if content.get("uptrain", True) is None else {}
        recipe = cls.build(migrations.recipe(content) | bare, where=f"Recipe {path}")
        for point in ({}, *recipe.named_points()):
            ConvertSettings.build(recipe.convert | point, where=f"Recipe {path}")
        return recipe

    def named_points(self) -> list[dict[str, Any]]:
        crossed = [dict(zip(grid, row, strict=True)) for grid in self.grid for row in product(*_axes(grid))]
        return self.points + crossed


def _axes(grid: dict[str, Any]) -> list[list[Any]]:
    return [value if isinstance(value, list) else [value] for value in grid.values()]
