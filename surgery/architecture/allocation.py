"""The cache that an engine sets aside for one sequence, with its blocks and its padding. No torch."""

from collections import Counter
from collections.abc import Sequence

from surgery.modeling.layer_shape import LayerShape

VLLM_BLOCK = 16
LLAMA_CPP_BLOCK, LLAMA_CPP_BATCH = 256, 512  # a window also holds the tokens of one batch


def vllm_padded(counts: list[int]) -> list[int]:
    """vLLM puts each kind of layer in groups of one size, and pads each kind's last group."""
    fewest, most = min(filter(None, counts)), max(counts)
    size = most if most < 1.5 * fewest else fewest
    return [_rounded_up(count, size) for count in counts]


def allocated_bytes(shapes: Sequence[LayerShape], engine: str, context: int, share: float = 1) -> int:
    """In that share of 16 bits, while decoding. Of a fixed state, the engine's own padding is left out."""

    def tokens(window: int | None) -> int:
        if engine == "vllm":  # a window may straddle one more block
            return min(
                _rounded_up(context, VLLM_BLOCK), _rounded_up(window or context, VLLM_BLOCK) + VLLM_BLOCK
            )
        return _rounded_up(min(context, (window or context) + LLAMA_CPP_BATCH), LLAMA_CPP_BLOCK)

    layers = Counter(
        (2 * shape.cached_numbers * tokens(shape.sliding_window), shape.state_bytes(2), shape.sliding_window)
        for shape in shapes
    )
    # Layers that differ only in their heads share one group.
    pads = engine == "vllm" and len({key[1:] for key in layers}) > 1
    counts = vllm_padded(list(layers.values())) if pads else layers.values()
    pairs = zip(counts, layers, strict=True)
    return round(sum(count * (cache * share + state) for count, (cache, state, _) in pairs))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
