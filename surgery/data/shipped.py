"""The texts that ship with the package. texts/CREDITS.md has their sources and licences."""

from importlib.resources import files
from typing import Literal

TEXT_KINDS = "prose", "technical", "code"
SHIPPED = "the built-in texts"


def shipped_texts(use: Literal["evaluation", "calibration"]) -> dict[str, list[str]]:
    """Each kind's documents."""
    paths = sorted(files("surgery.data").joinpath("texts", use).iterdir(), key=lambda path: path.name)
    return {each: [p.read_text("utf-8") for p in paths if p.name.startswith(each)] for each in TEXT_KINDS}
