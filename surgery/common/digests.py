"""Hashes by which work is known."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def fingerprint(*causes: Any) -> str:
    """Of everything that decides a result."""
    return hashlib.sha256(json.dumps(causes, sort_keys=True, default=str).encode()).hexdigest()[:24]


def files_digest(paths: Iterable[Path], algorithm: Callable[[], Any] = hashlib.sha256) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, algorithm).digest())
    return whole.hexdigest()
