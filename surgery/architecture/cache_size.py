"""How a sequence's cache grows with its context, with sliding windows and fixed state. No torch."""

from bisect import bisect_left
from dataclasses import dataclass, replace

LONGEST_CONTEXT = 2**40
DEFAULT_CONTEXT = 8192
SERVED_IN = "bfloat16"  # shares are of a 16-bit cache, whatever a run computes in


@dataclass(frozen=True)
class CacheSize:
    layers: list[tuple[float, int | None]]  # each one's bytes a token, and its window
    state_bytes: int

    @property
    def bytes_per_token(self) -> int:
        """Below any window."""
        return round(sum(growth for growth, _ in self.layers))

    def at(self, context: int) -> int:
        """With the fixed state."""
        return self.state_bytes + round(
            sum(growth * min(context, window or context) for growth, window in self.layers)
        )

    def scaled(self, factor: float) -> "CacheSize":
        """With keys and values in fewer bits. A state keeps its own."""
        return replace(self, layers=[(growth * factor, window) for growth, window in self.layers])

    def break_even(self, baseline: "CacheSize") -> int | None:
        """The context past which a larger fixed state is outweighed by a smaller cache, if it ever is."""

        def smaller(context: int) -> bool:
            return self.at(context) < baseline.at(context)

        if self.state_bytes <= baseline.state_bytes or not smaller(LONGEST_CONTEXT):
            return None
        return bisect_left(range(LONGEST_CONTEXT), True, key=smaller) - 1
