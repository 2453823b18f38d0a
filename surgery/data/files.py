"""Read the rows of one file, in order or from anywhere in it, in bounded memory. No torch."""

import codecs
import csv
import io
import json
import math
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from surgery.data.rows import Where
from surgery.errors import SurgeryError, first_line

TEXT_PIECE = 2**14  # characters of plain text in a row
LONGEST_ALIGNMENT = 4096  # bytes searched for the end of a line, where plain text is cut
SIZE_PROBE = 2**22  # bytes decompressed to estimate a file's size
ENCODING = "utf-8-sig"
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Row:
    values: dict[str, Any] | str  # a str is a piece of plain text
    where: Where
    size: int  # in bytes, roughly


class Shard(ABC):
    """A file, or a part of one that can be read by itself."""

    seekable = False

    def __init__(self, path: Path, columns: set[str]) -> None:
        self.path, self.columns = path, columns  # the others need not be read
        self.name = str(path).encode(errors="backslashreplace").decode()

    @cached_property
    def size(self) -> int:
        """In bytes, once decompressed."""
        stored = self.path.stat().st_size
        if not _compression(self.path):
            return stored
        with self._explained(), self.path.open("rb") as raw, _decompressed(raw, self.path) as file:
            probed = len(file.read(SIZE_PROBE))
            return probed if probed < SIZE_PROBE else stored * probed // raw.tell()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def rows_between(self, start: int, end: int) -> Iterator[Row]:
        """Of a seekable shard. Ranges that cover its size give every row once."""
        raise NotImplementedError

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._explained(), self.path.open("rb") as raw, _decompressed(raw, self.path) as file:
            yield file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end + 10]
            raise SurgeryError(f"{self.name} is not UTF-8, near {near!r}. Save it as UTF-8.") from error
        except SurgeryError:
            raise
        except Exception as error:  # each decompressor and each parser has errors of its own
            raise SurgeryError(f"{self.name} could not be read: {first_line(error)}") from error

    def _line(self, number: int) -> str:
        return f"{self.name}, line {number:,}"

    def _line_at(self, offset: int) -> str:
        with self._open() as file:
            blocks = (file.read(min(SIZE_PROBE, offset - at)) for at in range(0, offset, SIZE_PROBE))
            return self._line(1 + sum(block.count(b"\n") for block in blocks))


class PlainText(Shard):
    def __init__(self, path: Path, columns: set[str]) -> None:
        super().__init__(path, columns)
        self.seekable = not _compression(path)
        with self._open() as file:
            if b"\0" in (start := file.read(LONGEST_ALIGNMENT)) or start.startswith(b"%PDF"):
                raise SurgeryError(f"{self.name} is not UTF-8 text. Give that, JSON, CSV, Parquet or Arrow.")

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            yield from self._pieces(file, 0)

    def rows_between(self, start: int, end: int) -> Iterator[Row]:
        with self._open() as file:
            start, end = (self._aligned(file, offset) for offset in (start, end))
            file.seek(start)
            yield from self._pieces(io.BytesIO(file.read(max(0, end - start))), start)

    def _pieces(self, file: Any, offset: int) -> Iterator[Row]:
        text = io.TextIOWrapper(file, encoding=ENCODING)
        while piece := text.read(TEXT_PIECE) + text.readline(LONGEST_ALIGNMENT):
            yield Row(piece, partial(self._line_at, offset), size := len(piece.encode()))
            offset += size

    def _aligned(self, file: Any, offset: int) -> int:
        """The next start of a line, or in a very long line, of a word or a character."""
        if not 0 < offset < self.size:
            return offset
        file.seek(offset)
        ahead = file.read(LONGEST_ALIGNMENT)
        found = (re.search(pattern, ahead) for pattern in (rb"\n", rb"(?= )", rb"(?=[^\x80-\xbf])"))
        return offset + next((each.end() for each in found if each), len(ahead))


class Json(Shard):
    """JSON Lines, or else an array of objects."""

    def __init__(self, path: Path, columns: set[str]) -> None:
        super().__init__(path, columns)
        with self._open() as file:
            start = file.read(LONGEST_ALIGNMENT).removeprefix(codecs.BOM_UTF8).lstrip()
        self._by_line = not re.match(rb"\[|\{[ \t]*[\r\n]|[^\n]*\r[^\n]", start)
        self.seekable = self._by_line and not _compression(path)

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            yield from self._lines(file, 0, math.inf) if self._by_line else self._values(file)

    def rows_between(self, start: int, end: int) -> Iterator[Row]:
        with self._open() as file:
            if start:  # the line that it cuts belongs to the range before
                file.seek(start - 1)
                if not file.readline(end - start + 1).endswith(b"\n"):
                    return
            yield from self._lines(file, file.tell(), end)

    def _lines(self, file: Any, offset: int, end: float) -> Iterator[Row]:
        while offset < end and (line := file.readline()):
            where, offset = partial(self._line_at, offset), offset + len(line)
            try:
                if text := line.decode(ENCODING).strip():
                    yield self._row(_JSON.decode(text), where, len(line))
            except (ValueError, RecursionError) as error:
                raise SurgeryError(f"{where()} is not valid JSON: {getattr(error, 'msg', error)}.") from error

    def _values(self, file: Any) -> Iterator[Row]:
        """One at a time, since the array may outgrow memory. ijson would refuse Python's NaN."""
        text, buffer, line = io.TextIOWrapper(file, encoding=ENCODING), "", 1
        while True:
            rest = buffer.lstrip(" \t\n,[]")
            line, buffer = line + buffer.count("\n", 0, len(buffer) - len(rest)), rest
            try:
                value, end = _JSON.raw_decode(buffer)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_off and (more := text.read(max(TEXT_PIECE, len(buffer)))):
                    buffer += more
                    continue
                if not buffer:
                    return
                raise SurgeryError(
                    f"{self._line(line + error.lineno - 1)} is not valid JSON: {error.msg}."
                ) from error
            yield self._row(value, partial(self._line, line), end)
            line, buffer = line + buffer.count("\n", 0, end), buffer[end:]

    @staticmethod
    def _row(value: Any, where: Where, size: int) -> Row:
        if not isinstance(value, dict):
            raise SurgeryError(f'{where()} is not a JSON object. Write each row as {{"text": ...}}.')
        return Row(value, where, size)


class Delimited(Shard):
    """CSV or TSV, with a header. Every value is text."""

    def rows(self) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)
        with self._open() as file:
            text = io.TextIOWrapper(file, newline="", encoding=ENCODING)
            first = text.readline()
            delimiter = "\t" if ".tsv" in self.path.name.lower() else max(",;\t|", key=first.count)
            reader, line = csv.reader(chain([first], text), delimiter=delimiter, strict=True), 1
            try:
                header = [name.strip() for name in next(reader)]
                for cells in reader:
                    where, line = partial(self._line, line + 1), reader.line_num
                    if any(cells[len(header) :]):
                        raise SurgeryError(
                            f"{where()} has more cells than the {len(header)} that line 1 names: "
                            f"{first.strip():.80}"
                        )
                    if any(cells):
                        values = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
                        yield Row(values, where, sum(map(len, cells)))
            except csv.Error as error:
                raise SurgeryError(f"{self._line(line + 1)} is badly quoted: {error}.") from error


class RowGroup(Shard):
    """Of a Parquet file."""

    group, first_row = 0, 0

    @classmethod
    def all_in(cls, path: Path, columns: set[str]) -> Iterator[Shard]:
        from pyarrow import parquet

        with cls(path, columns)._open() as file:
            metadata, first_row = parquet.read_metadata(file), 0
        for group in range(metadata.num_row_groups):
            shard, sizes = cls(path, columns), metadata.row_group(group)
            shard.group, shard.first_row, shard.size = group, first_row, sizes.total_byte_size
            first_row += sizes.num_rows
            yield shard

    def rows(self) -> Iterator[Row]:
        from pyarrow import parquet

        with self._open() as file:
            table, number = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False), self.first_row
            names = table.schema_arrow.names
            for batch in table.iter_batches(
                64, [self.group], [name for name in names if name.lower() in self.columns], use_threads=False
            ):
                yield from _table_rows(self, batch, number, names)
                number += len(batch)


class Arrow(Shard):
    """As `save_to_disk` writes it. The file is mapped, so any row can be read."""

    seekable = True

    @cached_property
    def _table(self) -> Any:
        from datasets.table import MemoryMappedTable

        with self._explained():
            return MemoryMappedTable.from_file(str(self.path)).table

    def rows(self) -> Iterator[Row]:
        return self.rows_between(0, self.size)

    def rows_between(self, start: int, end: int) -> Iterator[Row]:
        names = self._table.column_names
        table = self._table.select([name for name in names if name.lower() in self.columns])
        first, last = (min(offset, self.size) * len(self._table) // self.size for offset in (start, end))
        for number in range(first, last, 64):
            yield from _table_rows(self, table.slice(number, min(64, last - number)), number, names)


FORMATS: dict[str, Callable[[Path, set[str]], Iterable[Shard]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda *given: [Json(*given)]),
    **dict.fromkeys((".csv", ".tsv"), lambda *given: [Delimited(*given)]),
    ".parquet": RowGroup.all_in,
    ".arrow": lambda *given: [Arrow(*given)],
}


def open_file(path: Path, columns: set[str]) -> list[Shard]:
    if not path.stat().st_size:
        return []
    reader = FORMATS.get(format_of(path))
    return list(reader(path, columns)) if reader else [PlainText(path, columns)]


def format_of(path: Path) -> str:
    """Its suffix, below any compression's."""
    if _compression(path) == "zip" and zipfile.is_zipfile(path):
        return Path(next(iter(_members(path)), "")).suffix.lower()
    return Path(path.stem if _compression(path) else path).suffix.lower()


def without_nulls(value: Any) -> Any:
    """Arrow gives every object all the keys that any other has, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(without_nulls, value)) if is_nested else value


def _table_rows(shard: Shard, batch: Any, first: int, names: list[str]) -> Iterator[Row]:
    for number, values in enumerate(batch.to_pylist(maps_as_pydicts="lossy"), start=first + 1):
        where = partial("{}, row {:,}".format, shard.name, number)
        yield Row(dict.fromkeys(names) | without_nulls(values), where, batch.nbytes // len(batch))


def _compression(path: Path) -> str | None:
    return "zstd" if path.suffix.lower() == ".zstd" else infer_compression(path.name)


def _members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [
            name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))
        ]


def _decompressed(raw: Any, path: Path) -> Any:
    if _compression(path) != "zip":
        return compr[_compression(path)](raw, mode="rb")
    if len(members := _members(path)) != 1:
        raise ValueError(f"it holds {len(members)} files. Unpack it, and give the folder.")
    return compr["zip"](raw, filename=members[0])
