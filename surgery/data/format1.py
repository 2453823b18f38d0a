"""Read text exactly as the first release did, so that a run which it saved resumes with the same tokens."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.checkpoint.source import Source
from surgery.data.corpus import Corpus, HubSplit
from surgery.data.encoding import Encoder
from surgery.data.folders import data_files
from surgery.data.rows import Conversation, Document, Item, Omissions, normalise
from surgery.errors import SurgeryError, first_line
from surgery.settings.convert import ConvertSettings
from surgery.settings.uptrain import UptrainSettings

ROW_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}


@dataclass(frozen=True)
class _Rendered(Conversation):
    """A save identifies a conversation by its rendered text."""

    text: str = ""

    @property
    def content(self) -> str:
        return self.text

    def skips(self, index: int) -> bool:
        return False


class Format1Encoder(Encoder):
    """Only every other sequence starts with BOS."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, embedding_rows: int) -> None:
        super().__init__(tokenizer, embedding_rows)
        self._every, self.bos = Encoder(tokenizer, embedding_rows), None

    def text_of(self, item: Item, omitted: Omissions) -> str:
        return item.text if isinstance(item, _Rendered) else super().text_of(item, omitted)

    def with_bos(self, sequences: Tensor) -> Tensor:
        sequences = sequences.clone()
        sequences[::2] = self._every.with_bos(sequences[::2])
        return sequences


@dataclass(frozen=True)
class Format1Corpus(Corpus):
    """From its start, with every file of a folder, and only `text` or `messages`."""

    tokenizer: Any = None

    def sample(self, encoder: Encoder, omitted: Omissions, seed: int, count: int, length: int) -> Tensor:
        return encoder.joined(self.items(omitted), omitted, count * length)

    def spread(self, omitted: Omissions, seed: int, characters: int, run_characters: int) -> Iterator[Item]:
        return self.items(omitted)

    def items(self, omitted: Omissions) -> Iterator[Item]:
        from datasets import IterableDataset

        if not self.path.exists():
            yield from self._from_rows(HubSplit(self.data, self.default_split).unchanged_rows(), omitted)
            return
        for file in data_files(self.path) if self.path.is_dir() else [self.path]:
            reader = ROW_FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix, "text")
            options = {"encoding": "utf-8-sig", "keep_linebreaks": True} if reader == "text" else {}
            try:
                read = getattr(IterableDataset, f"from_{reader}")
                rows = read(glob.escape(str(file.absolute())), **options) if file.stat().st_size else []
                if reader != "text":
                    yield from self._from_rows(rows, omitted)
                    continue
                yield from (Document(row["text"], ends=False) for row in rows)
            except Exception as error:  # datasets lets its parsers' own errors through
                raise SurgeryError(f"{file} could not be read as {reader}: {first_line(error)}") from error
            yield from [Document("\n")] * self.path.is_dir()

    def _from_rows(self, rows: Iterable[dict[str, Any]], omitted: Omissions) -> Iterator[Item]:
        for row in rows:
            content = row.get(self.fields.text if row.get(self.fields.text) is not None else "messages")
            if self.fields.target:
                yield from filter(None, [normalise(row, lambda: self.data, self.fields, omitted)])
            elif isinstance(content, list):
                text = self.tokenizer.apply_chat_template(content, tokenize=False) if content else ""
                yield _Rendered(content, lambda: self.data, text=text)
            elif isinstance(content, str):
                yield Document(content, ends=bool(content) and content.find("\n") != len(content) - 1)


def open_corpora(
    source: Source, settings: ConvertSettings | UptrainSettings, text_format: int
) -> tuple[Encoder, list[Corpus]]:
    """As `text_format` reads it."""
    encoder = (Format1Encoder if text_format == 1 else Encoder).of(source)
    corpora = Corpus.all_of(settings, encoder, source.architecture.family.encoder_decoder)
    if text_format == 1:
        corpora = [Format1Corpus(**vars(corpus), tokenizer=encoder.tokenizer) for corpus in corpora]
    return encoder, corpora
