"""The versions that a result depends on. No torch."""

import platform
from importlib.metadata import version

from surgery import __version__


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "safetensors")}
    return {"surgery": __version__, "python": platform.python_version(), **libraries}
