"""Which bundled models vLLM's Transformers backend runs, and the config keys that it needs. No torch."""

from collections.abc import Sequence
from typing import Any

from surgery.modeling.family import Family
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import WindowShape


def runs_in_backend(family: Family, shapes: Sequence[LayerShape]) -> bool:
    """It keeps no first tokens. A summary needs each token's position, and logits that it can shift."""
    windowed = [shape for shape in shapes if isinstance(shape, WindowShape)]
    others = [shape for shape in shapes if not isinstance(shape, WindowShape)]
    if not (family.is_plain_decoder and all(shape.is_ordinary for shape in others)):
        return False
    if family.defaults.get("attn_logit_softcapping") and any(shape.summary for shape in windowed):
        return False
    is_plain = family.blocks_pass_arguments and not (family.sinks or family.linear_module)
    return not windowed or (is_plain and not any(shape.first_tokens for shape in windowed))


def head_counts(shapes: Sequence[LayerShape]) -> dict[str, Any]:
    """It sizes the cache from these keys."""
    key, most = "num_key_value_heads", max(shape.cached_heads for shape in shapes)
    others = {
        str(n): {key: shape.cached_heads} for n, shape in enumerate(shapes) if shape.cached_heads != most
    }
    return {key: most} | ({"per_layer_config": others} if others else {})
