"""Find a checkpoint, in a folder or on the Hub, and fetch only what is needed of it. No torch."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from surgery.architecture import Architecture
from surgery.errors import SurgeryError, first_line

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
RECORD = "surgery.json"
# An allow-list, so that adapters, other weight formats and stray files never reach an output.
SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model*",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "N[Oo][Tt][Ii][Cc][Ee]*",
    "COPYING*",
    "USE_POLICY*",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise SurgeryError(f"{path} is not valid JSON: {error}. Repair it or download it again.") from error
    if not isinstance(content, dict):
        raise SurgeryError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Source:
    """A checkpoint whose config has been read. Nothing else is downloaded until it is asked for."""

    name: str
    folder: Path
    revision: str | None  # the Hub commit; None for a local folder
    architecture: Architecture

    @classmethod
    def locate(cls, model: str | Path, revision: str | None = None) -> "Source":
        name, path = str(model), Path(model).expanduser()
        if path.is_dir():
            folder, revision = path.resolve(), None
            name = str(folder) if path.name in ("", "..") else name
            _require_config(name, folder)
        elif path.exists():
            raise SurgeryError(f"{name} is a file. Give the folder that holds {CONFIG}, or a Hub id.")
        else:
            from huggingface_hub import hf_hub_download

            with _hub_errors(name):
                folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
            revision = folder.name
        return cls(name, folder, revision, Architecture.read(name, read_json(folder / CONFIG)))

    def side_files(self) -> list[Path]:
        self._download([*SIDE_FILES, RECORD])
        return sorted(
            {path for pattern in SIDE_FILES for path in self.folder.glob(pattern) if path.is_file()}
        )

    def weight_files(self) -> list[Path]:
        """The safetensors files that transformers would read: the single file, or else the index's shards."""
        self._download([SINGLE_FILE, INDEX])
        if (self.folder / SINGLE_FILE).is_file():
            return [self.folder / SINGLE_FILE]
        if not (self.folder / INDEX).is_file():
            raise SurgeryError(
                f"{self.name} has neither {SINGLE_FILE} nor {INDEX}. If its weights are in "
                "pytorch_model.bin, load it with transformers and call save_pretrained."
            )
        shards = self._shard_names()
        self._download(shards)
        for shard in shards:
            if not (self.folder / shard).is_file():
                raise SurgeryError(
                    f"{self.name}: {INDEX} names {shard}, which is missing. Download it again."
                )
        return [self.folder / shard for shard in shards]

    @cached_property
    def digest(self) -> str:
        """Of the config and every byte of the weights."""
        whole = hashlib.sha256()
        for path in (self.folder / CONFIG, *self.weight_files()):
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()

    def download_bytes(self) -> int:
        """How much of the weights is not on this machine yet."""
        if self.revision is None or (self.folder / SINGLE_FILE).is_file():
            return 0
        self._download([INDEX])
        names = self._shard_names() if (self.folder / INDEX).is_file() else [SINGLE_FILE]
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        missing = [name for name in names if not (self.folder / name).is_file()]
        with _hub_errors(self.name):
            urls = (hf_hub_url(self.name, name, revision=self.revision) for name in missing)
            return sum(get_hf_file_metadata(url).size or 0 for url in urls)

    def _shard_names(self) -> list[str]:
        weight_map = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise SurgeryError(f"{self.name}: {INDEX} has no weight_map. Download it again.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if Path(shard).name != shard:
                raise SurgeryError(f"{self.name}: {INDEX} names {shard!r}, which is not in its own folder.")
        return shards

    def _download(self, patterns: list[str]) -> None:
        if self.revision is not None:
            from huggingface_hub import snapshot_download

            with _hub_errors(self.name):
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)


def _require_config(name: str, folder: Path) -> None:
    if (folder / CONFIG).is_file():
        return
    if (folder / "adapter_config.json").is_file():
        raise SurgeryError(
            f"{name} is a LoRA adapter. Merge it first, with peft: "
            "AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(FOLDER)."
        )
    raise SurgeryError(f"{name} has no {CONFIG}. Give a checkpoint folder or a Hub id as MODEL.")


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise SurgeryError(f"There is no folder {name}, and it is not a Hub id. Check the path.") from error
    except errors.GatedRepoError as error:
        raise SurgeryError(
            f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise SurgeryError(f"{name} has no {CONFIG} on the Hub. Give a transformers checkpoint.") from error
    except errors.HfHubHTTPError as error:
        raise SurgeryError(
            f"There is no folder {name}, and the Hub answered {error.response.status_code} for that id. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise SurgeryError(
            f"There is no folder {name}, and it could not be fetched from the Hub "
            f"({first_line(error.__cause__ or error)}). Check the spelling and the network."
        ) from error
