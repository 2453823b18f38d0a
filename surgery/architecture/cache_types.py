"""The rounded caches that the engines offer, by their own names. No torch."""

from dataclasses import dataclass

GGML_BLOCK = 32


@dataclass(frozen=True)
class CacheType:
    name: str
    engine: str
    bits: int
    scale_bytes: int = 0  # beside each block
    block: int | None = None  # the numbers that share a scale, if not a whole head

    def share(self, head_dim: int) -> float:
        """Of a 16-bit cache."""
        return self.bits / 16 + self.scale_bytes / 2 / (self.block or head_dim)


# Of an engine's caches with the same bits, the first is the one that its users choose.
CACHE_TYPES = {
    each.name: each
    for each in (
        CacheType("fp8", "vllm", 8),
        CacheType("int8_per_token_head", "vllm", 8, 4),
        CacheType("int4_per_token_head", "vllm", 4, 4),
        CacheType("q8_0", "llama.cpp", 8, 2, GGML_BLOCK),
        CacheType("f8_e4m3", "llama.cpp", 8),
        CacheType("q4_0", "llama.cpp", 4, 2, GGML_BLOCK),
    )
}
FP8 = CACHE_TYPES["fp8"]


def cache_for(name: str | None, engine: str | None) -> CacheType | None:
    """Another engine's name stands for this engine's usual cache of as many bits."""
    if (asked := CACHE_TYPES.get(name or "")) is None or asked.engine == engine:
        return asked
    return next(
        (each for each in CACHE_TYPES.values() if (each.engine, each.bits) == (engine, asked.bits)), asked
    )


def usual_caches(engine: str | None) -> list[CacheType]:
    """In 8 bits and in 4."""
    return [each for name in ("fp8", "q4_0") if (each := cache_for(name, engine))]
