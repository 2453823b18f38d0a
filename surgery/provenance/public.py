"""Remove local paths from a record before it is published. No torch."""

from pathlib import PurePath
from typing import Any

PLACES = "model", "teacher", "baseline", "data"  # keys that hold a Hub id or a local path
# Texts that have a name and no path.
DESCRIPTIONS = "text that the source wrote", "text that the teacher wrote", "the Python manual"


def without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """A local path becomes ./NAME. Only what was recorded as coming from the Hub keeps its whole name."""
    public = {*DESCRIPTIONS, *record.get("hub_ids", [])}

    def cleaned(value: Any, key: str | None = None) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        if key in PLACES and isinstance(value, str) and value not in public:
            return f"./{PurePath(value).name}"
        return value

    return cleaned(record)
