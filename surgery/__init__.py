"""Shrink the KV cache of a pretrained Hugging Face model, and measure what it costs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surgery.errors import SurgeryError

if TYPE_CHECKING:
    from surgery.api import convert, eval, export, inspect, push, recipes, run, sweep, uptrain

__version__ = "0.1.0"
__all__ = [
    "SurgeryError",
    "convert",
    "eval",
    "export",
    "inspect",
    "push",
    "recipes",
    "run",
    "sweep",
    "uptrain",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("surgery.api"), name)
    raise AttributeError(f"module 'surgery' has no attribute {name!r}")
