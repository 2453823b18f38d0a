"""What others may read of a record or a result: its numbers, and only the texts that are listed. No torch."""

import re
from collections.abc import Callable, Collection
from dataclasses import is_dataclass, replace
from pathlib import Path, PurePath
from typing import Any, TypeVar

from surgery.settings.fields import MIXTURE_SEPARATOR

Value = TypeVar("Value")

# Keys whose values hold only this package's own words, a user's settings, or hashes.
PUBLIC = {
    *("method", "mixer", "sink", "engine", "cache_dtype", "layers", "linear_layers", "window_layers"),
    *("value_ratio", "tokens", "objective", "train", "tracker", "text_field", "target_field", "quant"),
    *(
        "device",
        "dtype",
        "runtimes",
        "versions",
        "machine",
        "verb",
        "licence",
        "loader",
        "model_type",
        "gguf",
    ),
    *("revision", "fingerprint", "inputs", "checksums", "data_sha256", "weights_sha256", "tokenizer_sha256"),
    *("hub_ids", "files", "cache", "serve", "plan", "planned"),
    *("verdict", "decision", "of", "probe", "says_nothing", "metric"),
}
# A report also shows the --prompt that it was asked to, and replies to the built-in questions.
REPORTED = PUBLIC | {"prompt", "sample", "reply", "command"}
PLACES = "model", "teacher", "baseline", "data", "output", "report", "name"  # a Hub id or a local path
# Texts that have a name and no path.
DESCRIPTIONS = (
    "text that the source wrote",
    "text that the teacher wrote",
    "the Python manual",
    "the built-in texts",
)


def for_others(record: Value, hub_ids: Collection[str]) -> Value:
    """Only what was recorded as coming from the Hub keeps its whole name."""
    return _cleaned(record, None, PUBLIC, hub_ids.__contains__)


def for_report(result: Value) -> Value:
    return _cleaned(result, None, REPORTED, is_hub_id)


def is_hub_id(name: str) -> bool:
    """Of something that was read. If it is no file here, it came from the Hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:\S*)?", name)) and not Path(name).exists()


def _cleaned(value: Any, key: Any, public: set[str], is_public: Callable[[str], bool]) -> Any:
    """A local path becomes ./NAME, and any other text that is not public becomes empty."""
    if key in public:
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_cleaned(vars(value), None, public, is_public))
    if isinstance(value, dict):
        return {name: _cleaned(each, name, public, is_public) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [kept for each in value if (kept := _cleaned(each, key, public, is_public)) != ""]
    if not isinstance(value, str):
        return value
    if key not in PLACES:
        return ""
    if value in DESCRIPTIONS or (key == "name" and "/" not in value):
        return value
    parts = value.split(MIXTURE_SEPARATOR) if key == "data" else [value]
    return MIXTURE_SEPARATOR.join(
        part if is_public(part.partition("=")[0]) else f"./{PurePath(part).name}" for part in parts
    )
