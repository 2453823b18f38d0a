"""A source of text: a file, a folder or a Hub data set. Several, with weights, make a mixture."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surgery.common.digests import files_digest, fingerprint
from surgery.data.encoding import CHARACTERS_A_TOKEN, Encoder
from surgery.data.files import FORMATS, TEXT_PIECE, PlainText, Row, Shard, format_of, open_file, without_nulls
from surgery.data.folders import data_files, files_of_split
from surgery.data.rows import PAIRS_NEEDED, Document, Fields, Item, Omissions, normalise
from surgery.data.sampling import LEAST_SCAN_BYTES, spread_runs
from surgery.errors import SurgeryError, first_line
from surgery.settings.convert import ConvertSettings
from surgery.settings.fields import MIXTURE_SEPARATOR, weighted_sources
from surgery.settings.measuring import EvalSettings
from surgery.settings.uptrain import UptrainSettings

ROWS_SEARCHED_FOR_TEXT = 10_000
HUB_ROWS_DIGESTED = 1000
RUN_SEQUENCES = 4  # a sample takes runs of about this many consecutive sequences


class HubSplit(Shard):
    """Streamed. Its size is unknown, so a sample only shuffles the order of its files."""

    def __init__(self, data: str, default_split: str) -> None:
        super().__init__(Path(data), set())
        if data.startswith((".", "/", "~")) or format_of(self.path) in {*FORMATS, ".txt", ".raw", ".md"}:
            raise SurgeryError(f"There is no file {data}. Check the path given as --data.")
        self._default_split = default_split

    def rows(self, seed: int | None = None) -> Iterator[Row]:
        from datasets import load_dataset

        name, config, split = [*self.name.split(":", 2), "", ""][:3]
        try:
            splits = load_dataset(name, config or None, streaming=True)
            split = split or (next(iter(splits)) if len(splits) == 1 else self._default_split)
            if split not in splits:
                raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}")
            rows = splits[split] if seed is None else splits[split].shuffle(seed=seed, buffer_size=1)
            for number, row in enumerate(rows, start=1):
                where = partial("{}, row {:,}".format, self.name, number)
                yield Row(dict.fromkeys(row) | without_nulls(row), where, 0)
        except Exception as error:  # datasets lets its HTTP client's and its parsers' own errors through
            raise SurgeryError(
                f"There is no file {self.name}, and it could not be read as a Hub data set: "
                f"{first_line(error)}\n"
                "Give --data a file, a folder or ID[:CONFIG[:SPLIT]]."
            ) from error


@dataclass(frozen=True)
class Corpus:
    data: str  # a path, or a Hub data set as ID[:CONFIG[:SPLIT]]
    fields: Fields = field(default_factory=Fields)
    default_split: str = "train"
    weight: float = 1.0

    @classmethod
    def all_of(
        cls,
        settings: ConvertSettings | UptrainSettings | EvalSettings,
        encoder: Encoder,
        paired: bool = False,
    ) -> list[Self]:
        target = getattr(settings, "target_field", None) or ("target" if paired else None)
        has_template = bool(encoder.tokenizer.chat_template)
        fields = Fields(settings.text_field, target, has_template, getattr(settings, "assistant_only", False))
        split = "test" if isinstance(settings, EvalSettings) else "train"
        return [cls(data, fields, split, weight) for data, weight in weighted_sources(settings.data)]

    @property
    def path(self) -> Path:
        return Path(self.data).expanduser()

    def size_on_disk(self) -> int | None:
        """None for a Hub data set."""
        if not self.path.exists():
            return None
        files = data_files(self.path) if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files)

    def content_digest(self) -> str:
        """Of every byte. A Hub data set may be endless, so it is known by its first rows."""
        if self.path.exists():
            return files_digest(self.files(Omissions()))
        return fingerprint(
            [item.content for item in itertools.islice(self.items(Omissions()), HUB_ROWS_DIGESTED)]
        )

    def items(self, omitted: Omissions) -> Iterator[Item]:
        """From the start, in order."""
        return self._normalised(self._in_order(self._shards(omitted)), omitted)

    def spread(
        self, omitted: Omissions, seed: int, characters: int, run_characters: int
    ) -> Iterator[Item | None]:
        """Every item once, with the first `characters` from throughout. None marks a jump."""
        shards = self._shards(omitted)
        if isinstance(hub := next(iter(shards), None), HubSplit):
            return self._normalised(hub.rows(seed), omitted)
        if self._holds_at_most(shards, characters):
            return self._normalised(self._in_order(shards), omitted)
        runs = spread_runs(shards, run_characters, characters, seed, omitted)
        return self._normalised((row for run in runs for row in (*run, None)), omitted)

    def sample(self, encoder: Encoder, omitted: Omissions, seed: int, count: int, length: int) -> Tensor:
        """Tokens from throughout: enough for about `count` sequences, or all that there are."""
        left = CHARACTERS_A_TOKEN * count * length
        runs: list[list[Item]] = [[]]
        for item in self.spread(omitted, seed, left, RUN_SEQUENCES * CHARACTERS_A_TOKEN * length):
            if item is None:
                runs.append([])
            elif left <= 0:
                break
            else:
                runs[-1].append(item)
                left -= len(item.content)
        tokens = [encoder.joined(run, omitted) for run in runs]
        step = length if encoder.bos is None else length - 1
        if left <= 0:  # there is text to spare, so a run loses its remainder and no sequence spans a jump
            tokens = [run[: len(run) // step * step] if len(run) >= 2 * step else run for run in tokens]
        return torch.cat(tokens)

    def files(self, omitted: Omissions) -> list[Path]:
        return files_of_split(self.path, self.default_split, omitted) if self.path.is_dir() else [self.path]

    def _holds_at_most(self, shards: list[Shard], characters: int) -> bool:
        """A small file is read to find out, so that its unused fields do not count."""
        if not characters < (stored := sum(shard.size for shard in shards)) <= LEAST_SCAN_BYTES:
            return stored <= characters
        items = self._normalised(self._in_order(shards), Omissions())
        return all(total <= characters for total in accumulate(len(item.content) for item in items))

    def _shards(self, omitted: Omissions) -> list[Shard]:
        if not self.path.exists():
            return [HubSplit(self.data, self.default_split)]
        shards = [shard for file in self.files(omitted) for shard in open_file(file, self.fields.used)]
        plain = next((shard for shard in shards if isinstance(shard, PlainText)), None)
        if plain and self.fields.target:
            raise SurgeryError(f"{plain.name} is plain text. {PAIRS_NEEDED}")
        return shards

    def _in_order(self, shards: list[Shard]) -> Iterator[Row]:
        for shard in shards:
            yield from shard.rows()
            if isinstance(shard, PlainText) and self.path.is_dir():
                yield END_OF_FILE

    def _normalised(self, rows: Iterable[Row | None], omitted: Omissions) -> Iterator[Any]:
        usable, unusable = False, []
        for row in rows:
            if row is None:
                yield None
            elif isinstance(row.values, str):
                usable = True
                yield Document(row.values, ends=row is END_OF_FILE)
            elif (item := normalise(row.values, row.where, self.fields, omitted)) is not None:
                if re.search("[\ud800-\udfff]", item.content):
                    raise SurgeryError(f"The text of {row.where()} is not UTF-8. Save the file as UTF-8.")
                usable = True
                yield from _in_pieces(item)
            else:
                omitted.add(f"Rows with no text in a field {self.fields.text!r} were left out", row.where)
                unusable += [] if usable else [list(row.values)]
                if not usable and len(unusable) == ROWS_SEARCHED_FOR_TEXT:
                    break
        if unusable and not usable:
            names = ", ".join(dict.fromkeys(chain(*unusable)))[:300]
            if self.fields.target:
                raise SurgeryError(f"{self.data} has the fields {names}. {PAIRS_NEEDED}")
            raise SurgeryError(
                f"{self.data} has no text in a field {self.fields.text!r}. Choose --text-field from: {names}."
            )


END_OF_FILE = Row("\n", str, 1)  # after each plain file of a folder


def name_of(corpora: Sequence[Corpus]) -> str:
    return MIXTURE_SEPARATOR.join(corpus.data for corpus in corpora)


def _in_pieces(item: Item) -> Iterator[Item]:
    """A very long document, as pieces of running text, so that it is never tokenised at once."""
    if not isinstance(item, Document) or len(item.text) <= 4 * TEXT_PIECE:
        yield item
        return
    for piece in re.finditer(rf"(?s).{{1,{TEXT_PIECE}}}\S{{0,256}}", item.text):
        yield Document(piece[0], ends=item.ends and piece.end() == len(item.text))


def manual_tokens(encoder: Encoder, count: int) -> Tensor:
    """Of the manual that ships in Python."""
    from pydoc_data.topics import topics

    return encoder.joined((Document(text, ends=False) for text in topics.values()), Omissions(), count)
