"""Time a command in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SURGERY = str(Path(sys.executable).with_name("surgery"))


@dataclass(frozen=True)
class Finished:
    seconds: float
    peaks: list[tuple[str, float]]  # each line of stderr, and the most GiB held between it and the next
    stdout: str

    @property
    def peak_gib(self) -> float:
        return max(peak for _, peak in self.peaks)


def measure(*command: object, then_sync: bool = False, quiet: bool = True) -> Finished:
    """Linux only. A child's peak memory starts at its parent's, so call this before loading anything big."""
    os.sync()
    started, last, peaks = time.perf_counter(), "", []
    with (
        tempfile.TemporaryFile("w+") as stdout,
        subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=subprocess.PIPE, text=True) as child,
    ):
        for line in child.stderr or ():
            peaks.append((last, _take_peak_gib(child.pid)))
            last = line
            if not quiet:
                sys.stderr.write(line)
        _, status, usage = os.wait4(child.pid, 0)
        stdout.seek(0)
        printed = stdout.read()
    if status:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}\n{last}")
    if then_sync:
        os.sync()
    return Finished(time.perf_counter() - started, [*peaks, (last, usage.ru_maxrss / 2**20)], printed)


def _take_peak_gib(pid: int) -> float:
    """Reads the peak and resets it. A process that has ended leaves its last peak to `wait4`."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    with suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(found[1]) / 2**20 if found else 0.0
