"""Read untrusted JSON and YAML, with limits on size and nesting. No torch."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from surgery.common.units import format_bytes
from surgery.errors import SurgeryError

CONFIG_BYTES, INDEX_BYTES, RECIPE_BYTES = 4 * 2**20, 64 * 2**20, 64 * 2**10
DEEPEST = 64


def read_json(path: Path, most_bytes: int = INDEX_BYTES) -> dict[str, Any]:
    try:
        content = json.loads(_read(path, most_bytes))
    except ValueError as error:
        raise SurgeryError(f"{path} is not valid JSON: {error}. Repair it or download it again.") from error
    except RecursionError as error:
        raise _too_deep(path) from error
    if not isinstance(content, dict):
        raise SurgeryError(f"{path} must hold a JSON object. Repair it or download it again.")
    _check_nesting(content, path, most_bytes)
    return content


def as_json(result: Any) -> dict[str, Any]:
    """A dataclass, less the fields that have no value."""
    return asdict(
        result, dict_factory=lambda items: {key: value for key, value in items if value is not None}
    )


def json_text(content: dict[str, Any]) -> str:
    """A path that is not UTF-8 holds surrogates, which become JSON's own escapes."""
    return json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json_text(content), encoding="utf-8")


def read_front_matter(path: Path) -> dict[str, Any]:
    """The YAML that opens a model card. Empty if there is none, or if it does not parse."""
    text = _read(path, CONFIG_BYTES).decode("utf-8-sig", errors="replace")
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if found := re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL):
            content = yaml.load(found[1], _Loader)
            return content if isinstance(content, dict) else {}
    return {}


def read_yaml(path: Path) -> Any:
    try:
        content = yaml.load(_read(path, RECIPE_BYTES), _RecipeLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise SurgeryError(f"{path} is not valid YAML: {error}") from error
    except RecursionError as error:
        raise _too_deep(path) from error
    _check_nesting(content, path, RECIPE_BYTES)
    return content


class _Loader(yaml.SafeLoader):
    def integer_or_ratio(self, node: Any) -> int | str:
        """YAML 1.1 would read the ratio 2:1 in base 60, as 121."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)

    def flatten_mapping(self, node: Any) -> None:
        """Merge keys multiply while the file loads, before its nesting can be checked."""
        super().flatten_mapping(node)
        if len(node.value) > RECIPE_BYTES:
            raise ValueError("its merge keys repeat too much.")


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer_or_ratio)


class _RecipeLoader(_Loader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        """YAML would keep the last of two values in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise ValueError(
                    f"line {key.start_mark.line + 1} gives the key {key.value!r} twice. Keep one."
                )
            seen.add(key.value)
        return node


def _read(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise SurgeryError(f"{path} could not be read: {error.strerror}.") from error
    if len(content) > most_bytes:
        raise SurgeryError(f"{path} is over the limit of {format_bytes(most_bytes)}. Check that it is whole.")
    return content


def _check_nesting(content: Any, path: Path, most_values: int) -> None:
    """Only YAML's aliases can give a file more values than bytes."""
    level, values = [content], 0
    for _ in range(DEEPEST + 1):
        holders = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list | tuple)
        ]
        if not holders:
            return
        if (values := values + sum(map(len, holders))) > most_values:
            raise SurgeryError(f"{path} expands to more than {most_values:,} values. Use fewer aliases.")
        level = [value for holder in holders for value in holder]
    raise _too_deep(path)


def _too_deep(path: Path) -> SurgeryError:
    return SurgeryError(f"{path} is nested deeper than the limit of {DEEPEST} levels.")
