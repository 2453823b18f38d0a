"""`--linear-layers`, `--window-layers`, `--layers` and `--value-ratio`, as people write them."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

GROWING = "grow"
UNCHANGED = "unchanged"  # in a plan
MOST_NAMED = 2**13  # more than any model has, so a longer range is still refused


def parse_layers(text: str) -> Fraction | list[range]:
    """A share such as `50%`, or indices such as `1,3,5-9`."""
    if share := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*%\s*", text):
        if not 0 < Fraction(share[1]) <= 100:
            raise ValueError(f"{text!r} must be more than 0% and at most 100%.")
        return Fraction(share[1]) / 100
    ranges = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", part)
        if not span or not (layers := range(int(span[1]), int(span[2] or span[1]) + 1)):
            raise ValueError(
                f"{text!r} names no layers. Write a share such as 50%, or indices such as 1,3,5-9."
            )
        ranges.append(layers)
    return ranges


def parse_ratios(text: str) -> list[Fraction]:
    """Value heads to a key head: `2`, `2:1` or `1:2`, or several of those between commas."""
    ratios = []
    for part in text.split(","):
        ratio = re.fullmatch(r"\s*([1-9][0-9]{0,2})(?::([1-9][0-9]{0,2}))?\s*", part)
        if not ratio:
            raise ValueError(f"{text!r} is not a ratio. Write 2:1, 1:2, one for each layer, or {GROWING}.")
        ratios.append(Fraction(int(ratio[1]), int(ratio[2] or 1)))
    return ratios


def parse_plan(text: str) -> dict[int, str]:
    """`0-3,7: window 256; 4: heads 1`, as each named layer's entry."""
    entries: dict[int, str] = {}
    for part in filter(str.strip, text.split(";")):
        named, _, entry = part.partition(":")
        if not entry.strip() or isinstance(ranges := parse_layers(named), Fraction):
            raise ValueError(f"{part.strip()!r} must be indices and a shape, as in `0-3,7: window 256`.")
        for layer in (layer for span in ranges for layer in span[:MOST_NAMED]):
            if layer in entries:
                raise ValueError(f"layer {layer} is named twice.")
            entries[layer] = " ".join(entry.split())
    return entries


def plan_groups(entries: Mapping[int, str]) -> dict[str, str]:
    """The layers that share an entry, between commas, and that entry."""
    distinct = dict.fromkeys(entries[layer] for layer in sorted(entries))
    return {",".join(str(n) for n in sorted(entries) if entries[n] == entry): entry for entry in distinct}


def plan_text(entries: Mapping[Any, Any]) -> str:
    return "; ".join(f"{layers}: {entry}" for layers, entry in entries.items())
