"""The types and flags that several stages share. No torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from surgery.common.units import parse_count, parse_duration
from surgery.modeling.layer_shape import Part
from surgery.settings.base import Flag

Count = Annotated[int, Field(gt=0, strict=True)]
Length = Annotated[int, Field(gt=1, strict=True)]
Tokens = Annotated[
    Count, BeforeValidator(lambda given: parse_count(given) if isinstance(given, str) else given)
]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(lambda given: parse_duration(given) if isinstance(given, str) else given),
]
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

Seed = Annotated[int, Field(ge=0, lt=2**32), Flag("Of every random draw.")]
Device = Annotated[str, Flag("cuda, cuda:1, mps or cpu.", default="the first that is there")]
DTYPE_FLAG = Flag("To compute in.", default="bfloat16 where the hardware has it")
TextField = Annotated[str, Flag("The field that holds a row's text.", "NAME")]
TargetField = Annotated[str | None, Flag("For T5, the field that holds a row's target.", "NAME", "target")]


def data_flag(purpose: str, default: str) -> Flag:
    formats = "a text, JSON Lines or Parquet file, a folder of them, or a Hub data set as ID[:CONFIG[:SPLIT]]"
    return Flag(f"Text to {purpose}: {formats}.", "DATA", default)


def seq_len_flag(default: str) -> Flag:
    return Flag("Tokens in a sequence.", "L", default)
