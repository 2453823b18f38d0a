"""The cache that an engine sets aside for one sequence, with its blocks and its padding. No torch."""

from collections import Counter
from collections.abc import Sequence

from surgery.architecture.vllm_backend import widening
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

    # In vLLM, layers that differ only in their heads share one group.
    grouped = engine == "vllm" and len({(shape.state_bytes(2), shape.sliding_window) for shape in shapes}) > 1
    widest = max(shape.cached_numbers * widening(shape) for shape in shapes)

    def numbers(shape: LayerShape) -> int:
        own, window, block = shape.cached_numbers, shape.sliding_window or context, VLLM_BLOCK
        if engine != "vllm":
            return own * _rounded_up(min(context, window + LLAMA_CPP_BATCH), LLAMA_CPP_BLOCK)
        own *= widening(shape)
        if grouped and own:  # pages are of one size, so a narrower layer's has more tokens, or padding
            own, block = (widest, block) if widest % own else (own, block * widest // own)
        # It may straddle one more.
        return own * min(_rounded_up(context, block), _rounded_up(window, block) + block)

    layers = Counter((2 * numbers(shape), shape.state_bytes(2), shape.sliding_window) for shape in shapes)
    counts = vllm_padded(list(layers.values())) if grouped else layers.values()
    pairs = zip(counts, layers, strict=True)
    return round(sum(count * (cache * share + state) for count, (cache, state, _) in pairs))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
