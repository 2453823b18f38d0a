"""The types and flags that several stages share. No torch."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from surgery.common.units import parse_bytes, parse_count, parse_duration, parse_share
from surgery.modeling.layer_shape import Part
from surgery.settings.base import Flag


def parsed(parse: Callable[[str], Any]) -> BeforeValidator:
    """For a number that may be written as text."""
    return BeforeValidator(lambda given: parse(given) if isinstance(given, str) else given)


Count = Annotated[int, Field(gt=0, strict=True)]
Length = Annotated[int, Field(gt=1, strict=True)]
Tokens = Annotated[Count, parsed(parse_count)]
Bytes = Annotated[Count, parsed(parse_bytes)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), parsed(parse_duration)]
# One number for every part, or a mapping in which "default" covers the parts that it leaves out.
ByPart = Annotated[
    dict[Literal[Part, "default"], Amount],
    BeforeValidator(lambda given: given if isinstance(given, Mapping) else {"default": given}),
]
# Entries between commas, which a recipe or a program may also give as a list or a lone number.
Listed = Annotated[
    str,
    BeforeValidator(
        lambda given: ",".join(map(str, given)) if isinstance(given, list | tuple | range) else str(given)
    ),
]


def split_commas(given: Any) -> Any:
    if isinstance(given, str):
        return [entry.strip() for entry in given.split(",")]
    return [given] if isinstance(given, int) else given


Counts = Annotated[list[Tokens], BeforeValidator(split_commas)]


def _as_sources(given: Any) -> Any:
    """One source is a string, and several are a list."""
    if isinstance(given, Mapping):
        given = [{source: weight} for source, weight in given.items()]
    if isinstance(given, list | tuple):
        entries = [
            [f"{k}={v}" for k, v in each.items()] if isinstance(each, Mapping) else [str(each)]
            for each in given
        ]
        if not (given := list(chain(*entries))):
            raise ValueError("it lists no text.")
        given = given[0] if len(given) == 1 else given
    if isinstance(given, str | list):
        weighted_sources(given)
    return given


def weighted_sources(data: str | list[str] | None) -> list[tuple[str, float]]:
    """Each is DATA or DATA=WEIGHT. A file whose own name has that form is that file."""
    sources = []
    for entry in [data] if isinstance(data, str) else data or []:
        found = re.fullmatch(r"(.+)=(-?[0-9]*\.?[0-9]+(?:e-?[0-9]+)?)%?", entry, re.DOTALL)
        source, weight = (
            (found[1], float(found[2])) if found and not Path(entry).expanduser().exists() else (entry, 1.0)
        )
        if not 0 < weight < math.inf:
            raise ValueError(f"the weight of {source} must be more than 0.")
        sources.append((source, weight))
    return sources


Data = Annotated[str | list[str], BeforeValidator(_as_sources)]
Seed = Annotated[int, Field(ge=0, lt=2**32), Flag("Of every random draw.")]
Device = Annotated[str, Flag("cuda, cuda:1, mps or cpu.", default="the first that is there")]
DTYPE_FLAG = Flag("To compute in.", default="bfloat16 where the hardware has it")
TextField = Annotated[str, Flag("The field that holds a row's text.", "NAME")]
TargetField = Annotated[str | None, Flag("For T5, the field that holds a row's target.", "NAME", "target")]


def data_flag(purpose: str, default: str) -> Flag:
    formats = "a file, a folder or a Hub data set as ID[:CONFIG[:SPLIT]]. Repeat it for a mixture"
    return Flag(f"Text to {purpose}: {formats}.", "DATA[=WEIGHT]", default, repeats=True)


def seq_len_flag(default: str) -> Flag:
    return Flag("Tokens in a sequence.", "L", default)


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(parse_share)]
Context = Annotated[
    Annotated[Tokens, Field(gt=1)] | None,
    Flag("The length that you serve, as 8192 or 32k.", "L", "8192, or the model's positions"),
]
MIXTURE_SEPARATOR = " + "


def _share_or_bytes(given: Any) -> Any:
    if isinstance(given, str) and re.search(r"[A-Za-z]\s*$", given):
        return parse_bytes(given)
    number = parse_share(given)
    if number >= 1 and (number < 1024 or number % 1 or str(given).strip().endswith("%")):
        raise ValueError(f"{given!r} must be a share below 100%, as 25%, or a size, as 64M.")
    return int(number) if number >= 1 else number


Budget = Annotated[float | int, BeforeValidator(_share_or_bytes), Field(gt=0)]  # an int is bytes
