"""The conversions that a sweep tries when no recipe names any. No torch."""

from collections.abc import Iterator
from typing import Any

from surgery.architecture.model import Architecture
from surgery.exporting.targets.engines import VLLM_LATENT, layers_between
from surgery.settings.choices import Engine
from surgery.transforms.latent import default_rope_dim

FACTORS = 2, 4  # by which each method shrinks the cache


def default_points(model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
    """The cheapest first. Some may be refused, as MLA is where keys are normalised."""
    within = ([g for g in model.valid_groups if g * factor <= model.kv_heads] for factor in FACTORS)
    counts = list(dict.fromkeys(max(valid, default=1) for valid in within)) if model.valid_groups else []
    if model.family.encoder_decoder:
        yield from ({"groups": groups, "method": method} for method in ("mean", "first") for groups in counts)
        return
    yield from ({"groups": groups, "method": method} for method in ("mean", "fit") for groups in counts)
    if engine:
        yield {"latent_dim": VLLM_LATENT[0], "rope_dim": VLLM_LATENT[1], "latent_norm": True}
    else:  # at the sizes of the grouped points, so that the two can be compared
        for size in [2 * groups * model.head_dim for groups in counts] or [model.cached // 2]:
            rope = default_rope_dim(model, size * 3 // 4)
            yield {"latent_dim": min(size - rope, model.hidden), "rope_dim": rope}
    for factor in (factor for factor in FACTORS if factor <= model.layers):
        regular = engine == "llama.cpp"
        yield {"linear_layers": layers_between(model, factor) if regular else f"{100 - 100 // factor}%"}
