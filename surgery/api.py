"""The verbs. Each checks what it can from the config before it imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from surgery.checkpoint.source import Source
from surgery.choices import Dtype, Method, StoredDtype
from surgery.inspection import Inspection, inspect_architecture
from surgery.planning import plan_conversion
from surgery.recipe import (
    ConvertSettings,
    EvalSettings,
    InspectSettings,
    Recipe,
    load_recipe,
    shipped_recipes,
)

if TYPE_CHECKING:
    from surgery.conversion import Conversion
    from surgery.evaluation.comparison import Evaluation


@dataclass(frozen=True)
class Run:
    conversion: "Conversion"
    evaluations: list["Evaluation"]


@dataclass(frozen=True)
class ShippedRecipe:
    name: str
    description: str
    path: str


@dataclass(frozen=True)
class RecipeList:
    recipes: list[ShippedRecipe]


def inspect(
    model: str | Path,
    *,
    context: int | None = None,
    batch_size: int = 1,
    tensor_parallel: int = 1,
    dtype: StoredDtype | None = None,
) -> Inspection:
    """Describe a model's attention, and what each valid number of K/V heads would save."""
    settings = InspectSettings.from_arguments(locals())
    return inspect_architecture(Source.locate(model).architecture, settings)


def convert(
    model: str | Path = ".",
    *,
    groups: int | None = None,
    keep: float | None = None,
    method: Method = "mean",
    seed: int = 0,
    data: str | Path | None = None,
    text_field: str = "text",
    tokens: int | str | None = None,
    seq_len: int | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
) -> "Conversion":
    """Write a copy of `model` that keeps `groups` K/V heads, or at most the share `keep` of them.

    The method "fit" calibrates on `data`, or on text that the model writes. `dry_run` only estimates.
    """
    settings = ConvertSettings.from_arguments(locals())
    recipe = Recipe.build({"model": model, "output": output, "stages": [{"convert": settings}]})
    plan = plan_conversion(recipe, overwrite, resume)
    from surgery.conversion import convert_checkpoint, estimate_conversion

    return estimate_conversion(plan) if dry_run else convert_checkpoint(plan)


def eval(
    model: str | Path,
    *,
    baseline: str | Path | None = None,
    data: str | Path | None = None,
    text_field: str = "text",
    seq_len: int | None = None,
    windows: int | None = None,
    batch_size: int = 1,
    speed: bool = True,
    prompt: str | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
) -> "Evaluation":
    """Measure quality, cache and speed, beside `baseline` if there is one."""
    settings = EvalSettings.from_arguments(locals())
    source = Source.locate(model)
    from surgery.evaluation.comparison import Exam

    return Exam.prepare(source, settings).sit(source)


def run(
    recipe: str | Path,
    model: str | Path | None = None,
    *,
    groups: int | None = None,
    keep: float | None = None,
    method: Method | None = None,
    seed: int | None = None,
    data: str | Path | None = None,
    eval_data: str | Path | None = None,
    text_field: str | None = None,
    tokens: int | str | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
) -> Run:
    """Run a recipe, by name or path. Arguments that are given win over the recipe's values.

    `data` is the text to calibrate on, or in a recipe that calibrates nothing, the text to score.
    """
    flags = dict(locals())
    loaded = load_recipe(recipe).with_flags(flags)
    plan = plan_conversion(loaded, overwrite, resume)
    from surgery.conversion import convert_checkpoint, estimate_conversion
    from surgery.evaluation.comparison import Exam

    # The output will have the source's tokenizer and positions, so a bad eval stage can be refused now.
    exams = [
        Exam.prepare(plan.source, stage.eval.override(baseline=stage.eval.baseline or plan.source.name))
        for stage in loaded.stages
        if stage.eval
    ]
    if dry_run:
        return Run(estimate_conversion(plan), [])
    conversion = convert_checkpoint(plan)
    return Run(conversion, [exam.sit(Source.locate(conversion.output)) for exam in exams])


def recipes() -> RecipeList:
    """List the recipes that ship with the package."""
    shipped = shipped_recipes().items()
    return RecipeList(
        [ShippedRecipe(name, load_recipe(path).description, str(path)) for name, path in shipped]
    )
