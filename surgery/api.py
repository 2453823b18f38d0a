"""The verbs. Each checks what it can from the config before it imports torch."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import Checkpoint
from surgery.checkpoint.source import Source
from surgery.checkpoint.trust import trusting
from surgery.common.progress import say
from surgery.conversion.other_models import inspect_files
from surgery.conversion.planning import plan_conversion
from surgery.results.conversion import Conversion
from surgery.results.evaluation import Evaluation, PlannedEvaluation
from surgery.results.export import Export, Push
from surgery.results.inspection import Inspection
from surgery.results.recipes import RecipeList, Run, ShippedRecipe
from surgery.results.sweep import Sweep
from surgery.results.training import Uptraining
from surgery.runs.planning import plan_uptraining
from surgery.runs.recipes import load_recipe, shipped_recipes
from surgery.runs.reuse import refuse_other_work
from surgery.runs.runner import run_recipe
from surgery.runs.sweep.plan import plan_sweep
from surgery.settings.choices import (
    CacheDtype,
    Dtype,
    EngineName,
    Method,
    Mixer,
    Objective,
    Sink,
    StoredDtype,
    Tracker,
    Trained,
    TrainingDtype,
)
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import EvalSettings, InspectSettings
from surgery.settings.publishing import ExportSettings, PushSettings
from surgery.settings.recipe import PASSED_SETTINGS, Recipe
from surgery.settings.uptrain import UptrainSettings

# A source of text, several, or a mapping from each to its weight.
Sources = str | Path | Sequence[str | Path] | Mapping[str, float]


def inspect(
    model: str | Path,
    *,
    context: int | str | None = None,
    batch_size: int = 1,
    tensor_parallel: int = 1,
    gpu_memory: int | str | None = None,
    engine: EngineName | None = None,
    dtype: StoredDtype | None = None,
) -> Inspection:
    """Describe any model's cache, what can be done for it, and what each number of K/V heads would save."""
    settings = InspectSettings.from_arguments(locals())
    return inspect_files(Checkpoint.locate(model), settings)


def convert(
    model: str | Path = ".",
    *,
    max_cache: float | str | None = None,
    max_kl: float | None = None,
    layers: str | Mapping[str | int, str] | None = None,
    cache_dtype: CacheDtype | None = None,
    groups: int | None = None,
    keep: float | None = None,
    method: Method | None = None,
    linear_layers: str | Sequence[int] | None = None,
    mixer: Mixer | None = None,
    query_heads: int | None = None,
    key_heads: int | None = None,
    key_dim: int | None = None,
    value_dim: int | None = None,
    value_heads: int | None = None,
    value_ratio: str | int | Sequence[str | int] | None = None,
    latent_dim: int | None = None,
    rope_dim: int | None = None,
    latent_norm: bool | None = None,
    window_layers: str | Sequence[int] | None = None,
    window: int | str | None = None,
    sink: Sink | None = None,
    tensor_parallel: int | None = None,
    context: int | str | None = None,
    engine: EngineName | None = None,
    seed: int = 0,
    data: Sources | None = None,
    default_text: float | str | None = None,
    max_time: float | str | None = None,
    text_field: str = "text",
    tokens: int | str | None = None,
    seq_len: int | None = None,
    tune: bool = True,
    device: str = "auto",
    dtype: Dtype = "auto",
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> Conversion:
    """Write a copy of `model` with a smaller cache.

    With `max_cache` or `max_kl`, each layer's shape is planned by measurement, and the result has a verdict.
    `layers` gives such a plan. `cache_dtype` plans and tunes for a rounded cache.
    Otherwise it keeps `groups` K/V heads, or at most the share `keep` of them.
    `linear_layers`, a share such as "50%" or indices, are swapped to linear attention. That and the method
    "fit" calibrate on `data`, or on text that the model writes. The default method is "fit" beside linear
    layers, and otherwise "mean". `value_heads` or `value_ratio` alone widens a model's linear layers.
    `latent_dim` converts to multi-head latent attention instead, and calibrates too.
    `window_layers` keep only their last `window` tokens and a `sink`. `sink` alone refits a model's windows.
    `engine` refuses a shape that it would not load. `dry_run` only estimates.
    """
    settings = ConvertSettings.from_arguments(locals())
    recipe = Recipe.build({"model": model, "output": output, "stages": [{"convert": settings}]})
    job = plan_conversion(recipe, overwrite, resume, closes=settings.has_budget)
    refuse_other_work({0: job})
    from surgery.conversion.stage import convert_checkpoint, estimate_conversion

    with trusting(trust_remote_code):
        if dry_run or not settings.has_budget:
            return estimate_conversion(job) if dry_run else convert_checkpoint(job)
        from surgery.runs.budget import convert_to_budget

        return convert_to_budget(job)


def uptrain(
    model: str | Path,
    *,
    objective: Objective = "distill",
    teacher: str | Path | None = None,
    data: Sources | None = None,
    text_field: str = "text",
    target_field: str | None = None,
    assistant_only: bool = False,
    tokens: int | str | None = None,
    pretraining_tokens: int | str | None = None,
    seq_len: int | None = None,
    context: int | str | None = None,
    batch_size: int | None = None,
    train: Trained = "attention",
    lora_rank: int | None = None,
    lr: float | Mapping[str, float] | None = None,
    clip: float | Mapping[str, float] | None = None,
    scale_value_lr: bool = False,
    value_dropout: float = 0.0,
    orthogonality: float = 0.0,
    seed: int = 0,
    micro_batch_size: int | None = None,
    gradient_checkpointing: bool = False,
    max_time: float | str | None = None,
    save_every: int | None = None,
    eval_every: int | None = None,
    tracker: Tracker | None = None,
    device: str = "auto",
    dtype: TrainingDtype = "auto",
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> Uptraining:
    """Write a copy of `model` that has been trained to match `teacher`, or to predict `data`.

    `lr` and `clip` take a number, or a mapping from "q", "k", "v", "o", "rest" and "default" to numbers.
    """
    settings, started = UptrainSettings.from_arguments(locals()), time.perf_counter()
    recipe = Recipe.build({"model": model, "output": output, "stages": [{"uptrain": settings}]})
    job = plan_uptraining(recipe, overwrite, resume)
    refuse_other_work({0: job})
    from surgery.training.stage import estimate_uptraining, uptrain_checkpoint

    with trusting(trust_remote_code):
        return (estimate_uptraining if dry_run else uptrain_checkpoint)(job, started)


def eval(
    model: str | Path,
    *,
    baseline: str | Path | None = None,
    context: int | str | None = None,
    max_kl: float | None = None,
    min_recall: float | str | None = None,
    quick: bool = False,
    rivals: bool = True,
    data: Sources | None = None,
    text_field: str = "text",
    target_field: str | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
    batch_size: int = 1,
    speed: bool = True,
    recall: bool = True,
    recall_lengths: str | Sequence[int] | None = None,
    contexts: str | Sequence[int] | None = None,
    batch_sizes: str | Sequence[int] | None = None,
    largest_batch: bool = False,
    chat: bool = True,
    tasks: str | Sequence[str] | None = None,
    task_limit: int | None = None,
    cache_dtype: CacheDtype | None = None,
    engine: EngineName | None = None,
    max_time: float | str | None = None,
    prompt: str | None = None,
    record: bool = True,
    device: str = "auto",
    dtype: Dtype = "auto",
    output: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> Evaluation | PlannedEvaluation:
    """Measure quality, recall, cache and speed. With a `baseline`, say whether to ship at `context`.

    `max_kl` and `min_recall` are the verdict's limits, and with either, the baseline defaults to the source.
    Only `dry_run` gives a PlannedEvaluation.
    With `record`, a local output of this package gets the result in its card.
    `output` is a folder for a report.
    """
    settings = EvalSettings.from_arguments(locals())
    files = Checkpoint.locate(model)

    from surgery.evaluation.stage import evaluate

    with trusting(trust_remote_code):
        return evaluate(files, settings, output, overwrite, dry_run)


def sweep(
    model: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    **settings: Any,
) -> Sweep:
    """Make several conversions of `model`, score them all on one text, and write a report.

    `max_kl`, `min_recall` and `max_cache` choose the best. Points that an earlier run into the
    same `output` finished are reused, unless `overwrite`. `settings` are the command's other flags, and win
    over the recipe's values.
    """
    places = {"model": model, "recipe": recipe, "output": output, "overwrite": overwrite}
    job = plan_sweep(_known("sweep", settings) | places)
    from surgery.runs.sweep.runner import estimate_sweep, run_sweep

    with trusting(trust_remote_code):
        return estimate_sweep(job) if dry_run else run_sweep(job, afresh=overwrite)


def export(
    model: str | Path,
    *,
    gguf: bool = False,
    quant: str | None = None,
    llama_cpp: str | Path | None = None,
    device: str = "auto",
    output: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> Export:
    """Write a copy of `model` in a stock architecture, or with `gguf`, as a file for llama.cpp."""
    settings = ExportSettings.from_arguments(locals())
    from surgery.exporting.stage import export_checkpoint

    with trusting(trust_remote_code):
        return export_checkpoint(Source.locate(model), settings, output, overwrite, dry_run)


def push(
    model: str | Path, repo_id: str, *, private: bool = False, revision: str = "main", dry_run: bool = False
) -> Push:
    """Send an output to the Hub in one commit. `revision` is a branch, which is made if need be."""
    settings = PushSettings.from_arguments(locals())
    from surgery.hub.push import push_folder

    return push_folder(Path(model), settings, dry_run)


def run(
    recipe: str | Path,
    model: str | Path | None = None,
    *,
    output: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    **settings: Any,
) -> Run:
    """Run a recipe, by name or path. `settings` are any of its stages' arguments, and win over its values.

    `data` is the text to calibrate and train on, or in a recipe that does neither, the text to score.
    `repo_id` ends the recipe with a push.
    """
    flags = _known("run", settings) | {"model": model, "output": output}
    resolved = load_recipe(recipe).with_flags(flags)
    if unused := resolved.unused(flags):
        say(f"Warning: no stage of {recipe} uses {', '.join(unused)}.")
    with trusting(trust_remote_code):
        return run_recipe(resolved, overwrite, resume, dry_run)


def recipes() -> RecipeList:
    """List the recipes that ship with the package."""
    shipped = shipped_recipes().items()
    return RecipeList(
        [ShippedRecipe(name, load_recipe(path).description, str(path)) for name, path in shipped]
    )


def _known(verb: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Every setting of that verb, with None for those that were not given."""
    if unknown := sorted(settings.keys() - PASSED_SETTINGS[verb]):
        raise TypeError(f"{verb}() got an unexpected keyword argument {unknown[0]!r}")
    return dict.fromkeys(PASSED_SETTINGS[verb]) | settings
