"""Which bundled models vLLM's Transformers backend runs, and the config keys that it needs. No torch."""

from collections.abc import Sequence
from typing import Any

from surgery.modeling.family import Family
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import VLLM_WIDENING, WindowShape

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


def widening(shape: LayerShape) -> int:
    """The factor by which its heads are padded."""
    return VLLM_WIDENING if isinstance(shape, WindowShape) and shape.sink == "constant" else 1


def head_sizes(shapes: Sequence[LayerShape], head_dim: int) -> dict[str, Any]:
    """It sizes the cache from these keys."""
    usual = {"num_key_value_heads": max(shape.cached_heads for shape in shapes), "head_dim": head_dim}
    own = (
        {"num_key_value_heads": shape.cached_heads, "head_dim": head_dim * widening(shape)}
        for shape in shapes
    )
    others = {
        str(n): dict(sorted(each.items() - usual.items())) for n, each in enumerate(own) if each != usual
    }
    if not any(widening(shape) > 1 for shape in shapes):
        del usual["head_dim"]
    return usual | ({"per_layer_config": others} if others else {})
