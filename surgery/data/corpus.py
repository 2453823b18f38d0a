"""From a file, a folder of files or a Hub data set to token ids."""

import glob
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.architecture.model import Architecture
from surgery.data.lengths import PAIRS_NEEDED
from surgery.errors import SurgeryError, first_line
from surgery.settings.measuring import EvalSettings
from surgery.settings.uptrain import UptrainSettings

ROW_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
# Text is read until it holds this many tokens more than were asked for, so that where reading
# stopped cannot change how the wanted part is tokenised.
TOKEN_MARGIN = 256


@dataclass(frozen=True)
class Piece:
    """A line of running text, a whole document, a conversation as its template writes it, or a source."""

    text: str
    ends_document: bool = False
    messages: list[dict[str, Any]] | None = None
    target: str = ""


@dataclass(frozen=True)
class Corpus:
    """`data` is a path, or a Hub data set as ID[:CONFIG[:SPLIT]]. None is the manual that ships in Python."""

    data: str | None
    text_field: str = "text"
    default_split: str = "train"
    target_field: str | None = None  # with one, rows are pairs, and `text_field` holds the source

    @classmethod
    def of(
        cls, settings: EvalSettings | UptrainSettings, model: Architecture, default_split: str = "train"
    ) -> "Corpus":
        target_field = settings.target_field or ("target" if model.family.encoder_decoder else None)
        return cls(settings.data, settings.text_field, default_split, target_field)

    @property
    def name(self) -> str:
        return self.data or "the Python manual"

    def tokens(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> Tensor:
        """The first `limit` tokens, or all there are, as if the text were tokenised whole."""

        def encode(pieces: list[str]) -> list[int]:
            return tokenizer("".join(pieces), add_special_tokens=False, verbose=False).input_ids

        pieces: list[str] = []
        characters, enough = 0, 5 * (limit + TOKEN_MARGIN)
        for piece in self.pieces(tokenizer):
            # A blank line separates documents. Training puts EOS there instead.
            pieces.append(piece.text + "\n\n" * (piece.ends_document and not piece.text.endswith("\n")))
            characters += len(pieces[-1])
            if characters >= enough:
                if len(ids := encode(pieces)) >= limit + TOKEN_MARGIN:
                    break
                enough = 2 * characters
        else:
            ids = encode(pieces)
        return torch.tensor(ids[:limit], dtype=torch.long)

    def size_on_disk(self) -> int | None:
        """None for a text that is no local file or folder."""
        if self.data is None or not (path := Path(self.data).expanduser()).exists():
            return None
        return sum(file.stat().st_size for file in (_data_files(path) if path.is_dir() else [path]))

    def pieces(self, tokenizer: PreTrainedTokenizerBase) -> Iterator[Piece]:
        if self.data is None:
            from pydoc_data.topics import topics

            yield from map(Piece, topics.values())
            return
        path = Path(self.data).expanduser()
        if not path.exists():
            yield from self._row_pieces(self._hub_rows(self.data), tokenizer)
            return
        for file in [path] if not path.is_dir() else _data_files(path):
            kind = ROW_FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix, "text")
            rows = _file_rows(file, kind)
            if kind != "text":
                yield from self._row_pieces(rows, tokenizer)
                continue
            if self.target_field:
                raise SurgeryError(f"{file} is plain text. {PAIRS_NEEDED}")
            yield from (Piece(row["text"]) for row in rows)
            if path.is_dir():
                yield Piece("\n", ends_document=True)

    def _hub_rows(self, data: str) -> Iterator[dict[str, Any]]:
        suffix = Path(data).suffix.lower()
        if data.startswith((".", "/", "~")) or suffix in {*ROW_FORMATS, ".txt", ".raw", ".gz", ".md"}:
            raise SurgeryError(f"There is no file {data}. Check the path given as --data.")
        from datasets import load_dataset

        name, config, split = [*data.split(":", 2), "", ""][:3]
        try:
            splits = load_dataset(name, config or None, streaming=True)
            split = split or (next(iter(splits)) if len(splits) == 1 else self.default_split)
            if split not in splits:
                raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}")
            yield from splits[split]
        except Exception as error:  # datasets lets its HTTP client's and its parsers' own errors through
            raise SurgeryError(
                f"There is no file {data}, and it could not be read as a Hub data set: {first_line(error)}\n"
                "Give --data a file, a folder or ID[:CONFIG[:SPLIT]]."
            ) from error

    def _row_pieces(
        self, rows: Iterable[dict[str, Any]], tokenizer: PreTrainedTokenizerBase
    ) -> Iterator[Piece]:
        for row in rows:
            if self.target_field:
                yield from self._pair(row, self.target_field)
                continue
            field = self.text_field if row.get(self.text_field) is not None else "messages"
            content = row.get(field)
            if isinstance(content, list):
                yield Piece(self._conversation(content, tokenizer), messages=content)
            elif isinstance(content, str):
                # Rows that are one whole line are lines of one text, as in WikiText. Others are documents.
                yield Piece(content, ends_document=bool(content) and content.find("\n") != len(content) - 1)
            elif content is not None or not {self.text_field, "messages"} & row.keys():
                raise SurgeryError(
                    f"{self.name} has no text in a field {self.text_field!r}. "
                    f"Choose --text-field from: {', '.join(row)}."
                )

    def _pair(self, row: dict[str, Any], target_field: str) -> Iterator[Piece]:
        source_field = "source" if self.text_field == "text" and "source" in row else self.text_field
        source, target = (_field(row, name) for name in (source_field, target_field))
        if isinstance(source, str) and isinstance(target, str):
            yield Piece(source, target=target)
        elif not all(name.partition(".")[0] in row for name in (source_field, target_field)) or (
            source is not None and target is not None
        ):
            raise SurgeryError(f"{self.name} has the fields {', '.join(row)}. {PAIRS_NEEDED}")

    def _conversation(self, messages: list[Any], tokenizer: PreTrainedTokenizerBase) -> str:
        if not tokenizer.chat_template:
            raise SurgeryError(
                f"{self.name} holds conversations, but the model has no chat template. Use text."
            )
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise SurgeryError(f"{self.name}: each message of a conversation needs a `role` and a `content`.")
        return str(tokenizer.apply_chat_template(messages, tokenize=False)) if messages else ""


def cut_sequences(tokens: Tensor, length: int) -> Tensor:
    """Consecutive sequences, [count, length]. The remainder is dropped."""
    return tokens[: len(tokens) // length * length].view(-1, length)


def with_bos(sequences: Tensor, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Where the tokenizer adds BOS, every other sequence starts with it: the model is run both ways."""
    bos = tokenizer.bos_token_id
    if bos is None or tokenizer("a").input_ids[:1] != [bos]:
        return sequences
    sequences = sequences.clone()
    for sequence in sequences[::2]:
        if sequence[0] != bos:
            sequence[:] = sequence.roll(1)
            sequence[0] = bos
    return sequences


def digest(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.contiguous().numpy().tobytes()).hexdigest()


def _field(row: dict[str, Any], name: str) -> Any:
    """Translation data nests its sides, as in `translation.en`."""
    outer, _, inner = name.partition(".")
    return row[outer].get(inner, row[outer]) if isinstance(row.get(outer), dict) else row.get(name)


def _data_files(folder: Path) -> list[Path]:
    """Hidden files and a data set's own README and licence are not its text."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.stem.upper() not in ("README", "LICENSE", "LICENCE")
    ]


def _file_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    from datasets import IterableDataset

    if path.stat().st_size == 0:
        return
    options = {"encoding": "utf-8-sig", "keep_linebreaks": True} if kind == "text" else {}
    try:
        yield from getattr(IterableDataset, f"from_{kind}")(glob.escape(str(path.absolute())), **options)
    except UnicodeDecodeError as error:
        raise SurgeryError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    except Exception as error:  # as above
        raise SurgeryError(f"{path} could not be read as {kind}: {first_line(error)}") from error
