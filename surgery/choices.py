"""The named options, apart from the settings so that `--help` need not import pydantic."""

from typing import Literal

Method = Literal["mean", "first", "random", "fit"]
StoredDtype = Literal["float32", "bfloat16", "float16"]
Dtype = Literal["auto", StoredDtype]
