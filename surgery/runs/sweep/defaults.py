"""The points that a sweep tries when no recipe names any. No torch."""

from collections.abc import Iterator
from typing import Any

from surgery.architecture.model import Architecture
from surgery.engines.base import Engine
from surgery.engines.stock_forms import layers_between
from surgery.plans.heads import valid_groups
from surgery.plans.latent import default_rope_dim
from surgery.settings.convert import DEFAULT_WINDOW

FACTORS = 2, 4  # by which the single methods shrink the cache
BUDGETS = 1 / 2, 1 / 4, 1 / 8


def default_points(model: Architecture, engine: Engine, max_cache: float | None) -> Iterator[dict[str, Any]]:
    """The settings of each, the cheapest to make first. Some may be refused."""
    valid, heads = valid_groups(model), model.largest_shape.cached_heads
    nearest = (max((each for each in valid if each * factor <= heads), default=1) for factor in FACTORS)
    groups = list(dict.fromkeys(nearest)) if valid else []
    for method in ("mean", "first" if model.family.encoder_decoder else "fit"):
        yield from ({"groups": count, "method": method} for count in groups)
    if model.family.encoder_decoder:
        return
    if engine.latent:
        yield {"latent_dim": engine.latent[0], "rope_dim": engine.latent[1], "latent_norm": True}
    else:  # at the sizes of the grouped points, so that the two can be compared
        for size in [2 * count * model.head_dim for count in groups] or [
            model.largest_shape.cached_numbers // 2
        ]:
            rope = default_rope_dim(model, size * 3 // 4)
            yield {"latent_dim": min(size - rope, model.hidden), "rope_dim": rope}
    for factor in (factor for factor in FACTORS if factor <= model.layers):
        yield {
            "linear_layers": layers_between(model, factor)
            if engine.needs_even_spacing
            else f"{100 - 100 // factor}%"
        }
    if model.positions > 2 * DEFAULT_WINDOW:
        yield from ({"window_layers": share} for share in ("50%", "67%"))
    yield from ({"max_cache": share} for share in (*BUDGETS, max_cache) if share and share < 1)
