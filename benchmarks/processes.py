"""Time a command in a process of its own."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

SURGERY = str(Path(sys.executable).with_name("surgery"))


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_gib: float
    stdout: str


def measure(*command: object, then_sync: bool = False, quiet: bool = True) -> Finished:
    """Linux only. A child's peak memory starts at its parent's, so call this before loading anything big."""
    os.sync()
    started = time.perf_counter()
    stderr = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=stderr, text=True) as child:
        assert child.stdout is not None
        stdout = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    if then_sync:
        os.sync()
    return Finished(time.perf_counter() - started, usage.ru_maxrss / 2**20, stdout)
