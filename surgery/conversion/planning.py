"""Settle a conversion from the config alone, so that a refusal precedes any download. No torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.architecture.model import Architecture
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.source import Source
from surgery.data.lengths import text_shape
from surgery.errors import SurgeryError
from surgery.exporting.targets.engines import require_engine
from surgery.settings.base import (
    LINEAR_KEYS,
    ConvertSettings,
)
from surgery.settings.recipe import Recipe
from surgery.transforms.latent import plan_latent
from surgery.transforms.linear import LinearPlan, plan_swap, plan_widening


@dataclass(frozen=True)
class Plan:
    source: Source
    converted: Architecture
    linear: LinearPlan | None
    settings: ConvertSettings  # with `groups` and `method` worked out
    output: Output
    recipe: dict[str, Any]  # resolved, as surgery.json records it
    resume: bool

    def ranked(self, ranking: list[int]) -> "Plan":
        """With the first layers of `ranking` as its linear ones."""
        assert self.linear is not None
        chosen = ranking[: len(self.linear.layers)]
        return replace(self, converted=self.converted.with_linear(self.linear.placed(chosen)))


def plan_conversion(recipe: Recipe, overwrite: bool, resume: bool = False) -> Plan:
    """Of a recipe's first stage."""
    source, settings = Source.locate(recipe.model or "."), recipe.stages[0].convert
    assert settings is not None
    settings, converted, linear = plan_shapes(source.architecture, settings)
    name = "-".join([Path(source.name).name, *_name_parts(settings, converted)])
    name += "-uptrained" if any(stage.uptrain for stage in recipe.stages) else ""
    output = Output.choose(recipe.output or default_output(source.folder, name), source.folder, overwrite)
    resolved = recipe.recorded()
    resolved["stages"][0] = {"convert": settings.recorded()}
    return Plan(source, converted, linear, settings, output, resolved, resume)


def plan_shapes(
    source: Architecture, settings: ConvertSettings
) -> tuple[ConvertSettings, Architecture, LinearPlan | None]:
    """The settings with their defaults worked out, the converted architecture, and its linear layers."""
    settings, converted, linear = _shape(source, settings)
    if settings.engine:
        require_engine(converted, settings.engine, layers_known=not (linear and linear.by_measurement))
    return settings, converted, linear


def _shape(
    source: Architecture, settings: ConvertSettings
) -> tuple[ConvertSettings, Architecture, LinearPlan | None]:
    _refuse_unused(source, settings)
    if source.linear:
        widened = plan_widening(source, settings)
        return settings, source.with_linear(widened.placed()), widened
    if settings.latent_dim:
        text_shape(source, settings)
        latent = plan_latent(source, settings)
        return settings.override(method="fit", rope_dim=latent.rope_dim), source.with_latent(latent), None
    linear, converted = plan_swap(source, settings) if settings.linear_layers else None, source
    settings = settings.override(method=settings.method or ("fit" if linear else "mean"))
    if not linear or settings.groups is not None or settings.keep is not None:
        if linear and len(linear.layers) == source.layers:
            raise SurgeryError(
                "With every layer linear, there are no K/V heads to group. Leave out --groups."
            )
        groups = _choose_groups(source, settings)
        settings, converted = settings.override(groups=groups), source.grouped(groups)
    if settings.calibrates:
        text_shape(source, settings)
    return settings, converted.with_linear(linear.placed()) if linear else converted, linear


def _refuse_unused(source: Architecture, settings: ConvertSettings) -> None:
    given = [key for key in ("groups", "keep", "method", *LINEAR_KEYS) if getattr(settings, key) is not None]
    if source.family.encoder_decoder and (settings.calibrates or set(given) & set(LINEAR_KEYS)):
        raise SurgeryError(
            f"{source.name} is an encoder-decoder, and those can only be pooled. "
            "Use --groups with --method mean, first or random, and then `surgery uptrain`."
        )
    if source.latent:
        raise SurgeryError(
            f"{source.name} already has latent attention. To change it, convert its source again."
        )
    if settings.latent_dim:
        others = [key for key in given if key != "method" or settings.method != "fit"]
        if others or source.linear:
            beside = f"--{others[0].replace('_', '-')}" if others else f"the linear layers of {source.name}"
            raise SurgeryError(f"--latent-dim fits every layer anew, so it does not go with {beside}.")
    elif settings.rope_dim is not None or settings.latent_norm:
        raise SurgeryError("--rope-dim and --latent-norm describe latent attention. Give --latent-dim too.")
    elif source.linear:
        if not given or not {"value_heads", "value_ratio"}.issuperset(given):
            raise SurgeryError(
                f"{source.name} already has linear layers, so it can only be widened, with --value-heads or "
                "--value-ratio alone. For any other change, convert its source again."
            )
    elif settings.linear_layers is None and (stray := [key for key in given if key in LINEAR_KEYS]):
        raise SurgeryError(
            f"--{stray[0].replace('_', '-')} describes linear layers, and {source.name} has none. "
            "Say which layers to swap, as in --linear-layers 50%."
        )


def _name_parts(settings: ConvertSettings, converted: Architecture) -> list[str]:
    if settings.widens:
        return ["widened"]
    if converted.latent:
        return [f"mla{converted.latent.latent_dim}"]
    parts = [f"linear{len(converted.linear)}"] * bool(converted.linear)
    if settings.groups:
        parts.append("mqa" if settings.groups == 1 else f"gqa{settings.groups}")
    return parts + [str(settings.method)] * (settings.method != ("fit" if converted.linear else "mean"))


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
