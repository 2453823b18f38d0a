"""Read and rewrite the metadata of a GGUF file, leaving its tensors as they are. No torch."""

import os
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

UINT32, FLOAT32, BOOL, STRING, ARRAY = 4, 6, 7, 8, 9
FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type
ALIGNMENT = 32
Metadata = dict[str, bytes]  # each value as it is stored, after its type


def encoded(value: int | float | str | list[bool]) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}?", ARRAY, BOOL, len(value), *value)
    return struct.pack("<II", UINT32, value) if isinstance(value, int) else struct.pack("<If", FLOAT32, value)


def read_metadata(path: Path) -> Metadata:
    with path.open("rb") as file:
        return _header(file)[1]


def rewrite(path: Path, output: Path, metadata: Metadata) -> None:
    with path.open("rb") as file, output.open("wb") as new:
        tensors, start = _header(file)[0], file.tell()
        for _ in range(tensors):  # a name, the dimensions, a type and an offset
            _skip(file, STRING)
            file.seek(8 * _number(file, "I") + 12, os.SEEK_CUR)
        end = file.tell()
        file.seek(0)
        new.write(file.read(8) + struct.pack("<QQ", tensors, len(metadata)))
        new.writelines(_string(key) + value for key, value in metadata.items())
        file.seek(start)
        new.write(file.read(end - start))
        new.write(bytes(-new.tell() % ALIGNMENT))
        file.seek(-end % ALIGNMENT, os.SEEK_CUR)
        shutil.copyfileobj(file, new)


def _header(file: BinaryIO) -> tuple[int, Metadata]:
    """The number of tensors, and the metadata."""
    file.seek(8)
    tensors, metadata = _number(file, "Q"), {}
    for _ in range(_number(file, "Q")):
        key, start = file.read(_number(file, "Q")).decode(), file.tell()
        _skip(file, _number(file, "I"))
        size = file.tell() - file.seek(start)
        metadata[key] = file.read(size)
    return tensors, metadata


def _skip(file: BinaryIO, value_type: int) -> None:
    if value_type == ARRAY:
        element = _number(file, "I")
        for _ in range(_number(file, "Q")):
            _skip(file, element)
    else:
        file.seek(
            _number(file, "Q") if value_type == STRING else struct.calcsize(FORMATS[value_type]), os.SEEK_CUR
        )


def _number(file: BinaryIO, code: str) -> int:
    return int(struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0])


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
