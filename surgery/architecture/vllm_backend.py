"""Which bundled models vLLM's Transformers backend runs, and the config keys that it needs. No torch."""

from collections.abc import Sequence
from typing import Any

from surgery.modeling.family import Family
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import WindowShape

WINDOW_FAMILIES = "Llama", "Mistral", "Ministral", "Qwen2", "Qwen3"  # whose attention `VllmWindow` repeats


def runs_in_backend(family: Family, shapes: Sequence[LayerShape]) -> bool:
    """It has one size of window, and keeps no first tokens."""
    windowed = [shape for shape in shapes if isinstance(shape, WindowShape)]
    others = [shape for shape in shapes if not isinstance(shape, WindowShape)]
    if not (family.is_plain_decoder and all(shape.is_ordinary for shape in others)):
        return False
    return not windowed or (
        family.title in WINDOW_FAMILIES
        and len({shape.window for shape in windowed}) == 1
        and not any(shape.sink == "first" for shape in windowed)
        and not any(shape.sliding_window for shape in others)
    )


def head_counts(shapes: Sequence[LayerShape]) -> dict[str, Any]:
    """It sizes the cache from these keys."""
    most = max(shape.cached_heads for shape in shapes)
    fewer = {
        str(n): {"num_key_value_heads": s.cached_heads} for n, s in enumerate(shapes) if s.cached_heads < most
    }
    return {"num_key_value_heads": most} | ({"per_layer_config": fewer} if fewer else {})
