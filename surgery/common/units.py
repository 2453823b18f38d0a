"""Counts, sizes and durations as people write and read them."""

import re
from fractions import Fraction


def parse_count(text: str) -> int:
    """`32768`, `32k` (the same) or `1.5M`."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmbt]?)", text.strip().lower())
    if not match or not (match[2] or match[1].isdigit()):
        raise ValueError(f"{text!r} is not a count. Write it as 32768, 32k or 5M.")
    return int(Fraction(match[1]) * 1024 ** ["", "k", "m", "b", "t"].index(match[2]))


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `45m`, `1.5h` or `2h30m`."""
    number = r"([0-9]+(?:\.[0-9]+)?)"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.strip())
    if not match or not any(match.groups()):
        raise ValueError(f"{text!r} is not a duration. Write it as 90s, 45m or 2h30m.")
    return sum(float(n or 0) * unit for n, unit in zip(match.groups(), (86_400, 3600, 60, 1), strict=True))


def parse_share(given: str | float) -> float:
    """`25%`, `0.25` or `1/4`."""
    text = str(given).strip()
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (ValueError, ZeroDivisionError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a share. Write it as 25%, 0.25 or 1/4.") from error


def format_bytes(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.4g} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def parse_bytes(text: str) -> int:
    """`80G`, `80GB` or `80GiB`, which are the same."""
    try:
        return parse_count(
            re.sub(r"\s*([kmgt])i?b?$", lambda unit: unit[1].replace("g", "b"), text.strip().lower())
        )
    except ValueError:
        raise ValueError(f"{text!r} is not a size. Write it as 80G or 512M.") from None
