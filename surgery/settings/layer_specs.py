"""`--linear-layers`, `--window-layers` and `--value-ratio`, as people write them."""

import re
from fractions import Fraction

GROWING = "grow"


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
