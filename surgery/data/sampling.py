"""Read shards in a seeded order whose every beginning is spread over them all. No torch."""

import heapq
import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, product
from typing import TypeVar

from surgery.data.files import Row, Shard
from surgery.data.rows import Omissions

MOST_OPEN_STREAMS = 32
# A shard that cannot seek is read in passes, which skip runs. A pass skips at most this many for each that it
# keeps, unless it would read less than the least scan.
LONGEST_STRIDE, LEAST_SCAN_BYTES = 64, 2**25
GOLDEN_RATIO = (5**0.5 - 1) / 2

Rows = list[Row]  # consecutive rows
Value = TypeVar("Value")


def spread_runs(
    shards: list[Shard], run_bytes: int, wanted_bytes: int, seed: int, omitted: Omissions
) -> Iterator[Rows]:
    """Every row once. The first `wanted_bytes` come from throughout the shards, in proportion to size."""
    draw = random.Random(seed)
    needed = math.ceil(sum(shard.size for shard in shards) / wanted_bytes)
    stride = min(needed, max(LONGEST_STRIDE, LEAST_SCAN_BYTES // wanted_bytes))
    readers = [
        (shard.size, _by_seeking(shard, run_bytes, draw.random())) for shard in shards if shard.seekable
    ]
    streams = [shard for shard in shards if not shard.seekable]
    if stride < needed and len(streams) == 1:
        what = f"Files that cannot seek were sampled from their first {stride / needed:.1%}"
        omitted.add(what, lambda: streams[0].name)
    draw.shuffle(streams)
    for queue in (streams[start::MOST_OPEN_STREAMS] for start in range(min(len(streams), MOST_OPEN_STREAMS))):
        passes = product(_spread_order(stride, draw.random()), queue)
        runs = chain.from_iterable(_by_skipping(shard, run_bytes, stride, kept) for kept, shard in passes)
        readers.append((sum(shard.size for shard in queue), runs))
    return interleave(readers, lambda run: sum(row.size for row in run), lambda: run_bytes * draw.random())


def interleave(
    sources: Sequence[tuple[float, Iterator[Value]]],
    size: Callable[[Value], float],
    lead: Callable[[], float],
) -> Iterator[Value]:
    """Takes from each source in proportion to its weight. `lead` is what each counts as having given."""
    queue = [(lead() / weight, index) for index, (weight, _) in enumerate(sources) if weight]
    heapq.heapify(queue)
    while queue:
        given, index = heapq.heappop(queue)
        weight, source = sources[index]
        if (value := next(source, None)) is not None:
            heapq.heappush(queue, (given + size(value) / weight, index))
            yield value


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that sum to `count`, each within 1 of its share."""
    ends = [round(count * total / sum(weights)) for total in accumulate(weights)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def _spread_order(count: int, start: float) -> Iterator[int]:
    """A permutation that needs no memory. Steps of the golden ratio keep any beginning evenly spaced."""
    step = max(1, round(count * GOLDEN_RATIO))
    while math.gcd(step, count) != 1:
        step += 1
    return ((int(start * count) + place * step) % count for place in range(count))


def _by_seeking(shard: Shard, run_bytes: int, start: float) -> Iterator[Rows]:
    for index in _spread_order(math.ceil(shard.size / run_bytes), start):
        if run := list(shard.rows_between(index * run_bytes, (index + 1) * run_bytes)):
            yield run


def _by_skipping(shard: Shard, run_bytes: int, stride: int, kept: int) -> Iterator[Rows]:
    run, size, index = [], 0, 0
    for row in shard.rows():
        run.append(row)
        if (size := size + row.size) >= run_bytes:
            if index % stride == kept:
                yield run
            run, size, index = [], 0, index + 1
    if run and index % stride == kept:
        yield run
