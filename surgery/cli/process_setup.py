"""Process-wide settings that save time. The command owns its process; the Python functions do not."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

LOAD_SECONDS = 0.1  # how long the load is watched
BUSY_CORE = 50  # the percentage that means a core is taken


def share_busy_cores() -> None:
    """Call before torch is imported.

    OpenMP's threads spin while they wait. That is a quarter faster on idle cores, and ten times slower when
    one spins on the core that another needs.
    """
    if sum(psutil.cpu_percent(LOAD_SECONDS, percpu=True)) > BUSY_CORE:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@contextmanager
def set_up_process(streaming: bool) -> Iterator[None]:
    """Enter before torch is imported. A `streaming` run only reads, pools and writes."""
    if streaming:
        gc.disable()  # collections slow torch's import, and pooling makes no cycles
    # Huge pages for large tensors. Small pages take longer to fault in than to fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        yield
    finally:
        gc.freeze()  # or the collection at exit walks every object of torch's
        gc.enable()
