"""Remove local paths from a record before it is published. No torch."""

from pathlib import PurePath
from typing import Any

from surgery.settings.fields import MIXTURE_SEPARATOR

PLACES = "model", "teacher", "baseline", "data"  # keys that hold a Hub id or a local path
# Texts that have a name and no path.
DESCRIPTIONS = (
    "text that the source wrote",
    "text that the teacher wrote",
    "the Python manual",
    "the built-in texts",
)


def without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """A local path becomes ./NAME. Only what was recorded as coming from the Hub keeps its whole name."""
    public = {*DESCRIPTIONS, *record.get("hub_ids", [])}

    def cleaned(value: Any, key: str | None = None) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [cleaned(each, key) for each in value]
        if key in PLACES and isinstance(value, str) and value not in public:
            parts = value.split(MIXTURE_SEPARATOR) if key == "data" else [value]
            return MIXTURE_SEPARATOR.join(
                part if part.partition("=")[0] in public else f"./{PurePath(part).name}" for part in parts
            )
        return value

    return cleaned(record)
