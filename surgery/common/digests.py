"""Hashes by which work is known."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

SAMPLES, SAMPLE_BYTES = 256, 4096


def fingerprint(*causes: Any) -> str:
    """Of everything that decides a result."""
    return hashlib.sha256(json.dumps(causes, sort_keys=True, default=str).encode()).hexdigest()[:24]


def files_digest(paths: Iterable[Path], algorithm: Callable[[], Any] = hashlib.sha256) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, algorithm).digest())
    return whole.hexdigest()


def sampled_digest(paths: Iterable[Path]) -> str:
    """Of blocks from throughout each file, or all of a small one. Any training changes it."""
    whole = xxh3_128()
    for path in paths:
        whole.update(str(size := path.stat().st_size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(start)
                whole.update(file.read(SAMPLE_BYTES))
    return whole.hexdigest()
