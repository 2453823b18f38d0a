"""How vLLM's cache is laid out, and how to divide heads among its kernels so that it pads least. No torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from .layer_shape import HeadGroup, LayerShape
from .softmax_shape import SoftmaxShape
from .window_shape import WindowShape

BLOCK = 16
MOST_GROUPS = 4  # each takes the scheduler's time at every step
MOST_KERNELS_A_LAYER = 6  # on average. Each is one more launch
MOST_TWINNED_HEADS = 32  # query heads in a kernel. FlashAttention 3 takes twice as many with sinks


class Entry(NamedTuple):
    """One kernel's cache."""

    numbers: int  # for each token
    window: int | None
    state_bytes: int = 0


@dataclass(frozen=True)
class Allocation:
    numbers: int  # of keys and values, for one sequence while it decodes
    state_bytes: int
    groups: int


@dataclass(frozen=True)
class Units:
    """The K/V heads in each kernel of one GPU. A layer's last kernel is filled up with a repeated head."""

    windowed: int
    others: int
    allocation: Allocation
    is_quick: bool  # whether it has few enough groups and kernels


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(counts: Sequence[int]) -> tuple[list[int], int]:
    """It puts each kind of entry in groups of one size, and pads each kind's last. Gives that size too."""
    fewest, most = min(filter(None, counts)), max(counts)
    size = most if most < 1.5 * fewest else fewest
    return [rounded_up(count, size) for count in counts], size


def allocate(entries: Mapping[Entry, int], context: int) -> Allocation:
    """With its blocks and its padding, but not its padding of a fixed state."""
    # Entries that differ only in their heads share one group.
    grouped = len({entry[1:] for entry in entries}) > 1
    widest, kinds = max(entry.numbers for entry in entries), Counter[tuple[int, int, int | None, int]]()
    for (own, window, state), count in entries.items():
        block = BLOCK
        if grouped and own:  # pages are of one size, so a narrower entry's has more tokens, or padding
            own, block = (widest, block) if widest % own else (own, block * widest // own)
        # A window may straddle one more block.
        tokens = min(rounded_up(context, block), rounded_up(window or context, block) + block)
        kinds[own * tokens, state, window, block] += count
    counts, size = padded(list(kinds.values())) if grouped else (list(kinds.values()), kinds.total())
    numbers = sum(count * kind[0] for count, kind in zip(counts, kinds, strict=True))
    state = sum(count * kind[1] for count, kind in zip(counts, kinds, strict=True))
    return Allocation(numbers, state, sum(counts) // size)


def is_divided(shapes: Sequence[LayerShape]) -> bool:
    """Whether only our own kernels serve these layers. Any others get one kernel each."""
    return any(isinstance(shape, WindowShape) and shape.summary for shape in shapes)


def heads_on(shape: SoftmaxShape, rank: int, gpus: int) -> range:
    """K/V heads are divided among the GPUs in order, or repeated if there are too few."""
    first = rank * shape.kv_heads // gpus
    return range(first, first + max(1, shape.kv_heads // gpus))


def window_of(group: HeadGroup, context: int) -> int | None:
    return group.window if group.window and group.window < context else None


@lru_cache(4096)
def most_on_a_gpu(shape: SoftmaxShape, gpus: int) -> tuple[int, ...]:
    """Of each group's heads. Every GPU must have the same kernels."""
    shares = [heads_on(shape, rank, gpus) for rank in range(gpus)]
    return tuple(max(sum(head in own for head in group.heads) for own in shares) for group in shape.groups)


def best_units(shapes: Sequence[SoftmaxShape], context: int, gpus: int = 1) -> Units:
    """The smallest cache that is quick to serve, or else the smallest."""
    # By its heads, its window, and whether they are a windowed layer's windowed ones.
    needs = Counter[tuple[int, int | None, bool]]()
    for shape in shapes:
        for place, (group, heads) in enumerate(zip(shape.groups, most_on_a_gpu(shape, gpus), strict=True)):
            needs[heads, window_of(group, context), isinstance(shape, WindowShape) and not place] += 1
    most = max(len(heads_on(shape, 0, gpus)) for shape in shapes)
    readers = max(shape.query_heads // gpus // len(heads_on(shape, 0, gpus)) for shape in shapes)
    # Layers with a window of the source's own need groups that no choice of ours can spare.
    own = sum(bool(window_of(shape.groups[0], context)) for shape in shapes if type(shape) is SoftmaxShape)
    most_groups = MOST_GROUPS + own // max(1, len(shapes) - own) * MOST_GROUPS // 2

    def tried(windowed: int, others: int) -> Units:
        entries = Counter[Entry]()
        for (heads, window, is_windowed), count in needs.items():
            unit = windowed if is_windowed else others
            entries[Entry(2 * unit * shapes[0].head_dim, window)] += count * -(-heads // unit)
        found = allocate(entries, context)
        is_quick = found.groups <= most_groups and entries.total() <= MOST_KERNELS_A_LAYER * len(shapes)
        return Units(windowed, others, found, is_quick)

    sizes = [size for size in range(most, 0, -1) if most % size == 0]
    twinned = [size for size in sizes if size == 1 or size * readers <= MOST_TWINNED_HEADS]
    options = (tried(*pair) for pair in product(twinned, sizes))
    return min(options, key=lambda units: (not units.is_quick, units.allocation.numbers))
