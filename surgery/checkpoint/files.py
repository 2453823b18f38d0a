"""Find a checkpoint, in a folder or on the Hub, and fetch only what is needed of it. No torch."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from surgery.architecture.supported import QUANTISED
from surgery.common.digests import files_digest, sampled_digest
from surgery.common.json_yaml import CONFIG_BYTES, read_front_matter, read_json
from surgery.errors import SurgeryError, first_line

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# In the order in which transformers looks for them.
WEIGHTS = SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"
GENERATION_CONFIG = "generation_config.json"
RECORD = "surgery.json"
CARD = "README.md"
ADAPTER = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARIES = "tokenizer.json", "tokenizer.model*", "spiece.model", "vocab.json", "tekken.json", "*.tiktoken"
MERGE_FIRST = (
    "Merge it first, with peft: "
    "AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(FOLDER)."
)
LICENCES = "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "N[Oo][Tt][Ii][Cc][Ee]*", "COPYING*", "USE_POLICY*"
# An allow-list, so that adapters, other weight formats and stray files never reach an output.
SIDE_FILES = (
    GENERATION_CONFIG,
    *VOCABULARIES,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "additional_chat_templates/*.jinja",
    *LICENCES,
)


@dataclass(frozen=True)
class Checkpoint:
    """The files of any model. Only its config has been read, and the rest is downloaded when asked for."""

    name: str
    folder: Path
    revision: str | None  # the Hub commit; None for a local folder
    config: dict[str, Any]

    @classmethod
    def locate(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        name, path = str(model), Path(model).expanduser()
        if path.is_dir():
            folder, revision = path.resolve(), None
            name = str(folder) if path.name in ("", "..") else name
            _require_config(name, folder)
        elif path.suffix == ".gguf" and path.exists():
            raise SurgeryError(f"{name} is a GGUF file, and as such {QUANTISED}")
        elif path.exists():
            raise SurgeryError(f"{name} is a file. Give the folder that holds {CONFIG}, or a Hub id.")
        else:
            from huggingface_hub import hf_hub_download

            with _hub_errors(name):
                folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
            revision = folder.name
        return Checkpoint(name, folder, revision, read_json(folder / CONFIG, CONFIG_BYTES))

    def stop_tokens(self) -> set[int]:
        """Every EOS that its configs list."""
        self._download([GENERATION_CONFIG])
        path = self.folder / GENERATION_CONFIG
        stated = (read_json(path) if path.is_file() else self.config).get("eos_token_id")
        return {token for token in (stated if isinstance(stated, list) else [stated]) if type(token) is int}

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER).is_file()

    def tokenizer_code(self) -> list[str]:
        """The files of a tokenizer that has code of its own."""
        self._download([TOKENIZER_CONFIG])
        if not (path := self.folder / TOKENIZER_CONFIG).is_file():
            return []
        named = re.findall(r"'(\w+)\.\w+'", str(read_json(path).get("auto_map")))
        return sorted({f"{module}.py" for module in named})

    def side_files(self) -> list[Path]:
        patterns = [*SIDE_FILES, *self.tokenizer_code()]
        self._download([*patterns, RECORD, ADAPTER])
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})

    def licence(self) -> dict[str, str]:
        """As its card's metadata gives it."""
        with suppress(SurgeryError):  # a cache that transformers filled has no card, and may be offline
            self._download([CARD])
            stated = read_front_matter(self.folder / CARD)
            keys = "license", "license_name", "license_link"
            first = {k: v[0] if isinstance(v, list) and v else v for k, v in stated.items() if k in keys}
            return {key: value for key, value in first.items() if isinstance(value, str)}
        return {}

    def fetch_code(self) -> None:
        self._download(["*.py"])

    def weight_files(self) -> list[Path]:
        """Those that transformers would read, and no others."""
        shards = self._shard_names
        self._download(list(map(glob.escape, shards)))
        for shard in shards:
            if not (self.folder / shard).is_file():
                raise SurgeryError(
                    f"{self.name}: its index names {shard}, which is missing. Download it again."
                )
        return [self.folder / shard for shard in shards]

    @cached_property
    def digest(self) -> str:
        """Of the config and every byte of the weights."""
        return files_digest([self.folder / CONFIG, *self.weight_files()], xxh3_128)

    @cached_property
    def sha256(self) -> str:
        """Of the same, for what is published. It takes longer than pooling does."""
        return files_digest([self.folder / CONFIG, *self.weight_files()])

    @cached_property
    def fingerprint(self) -> str:
        """Of a sample of the same, which takes no time."""
        return sampled_digest([self.folder / CONFIG, *self.weight_files()])

    @cached_property
    def tokenizer_digest(self) -> str:
        """With the chat template and the generation config."""
        return files_digest(path for path in self.side_files() if not any(map(path.match, LICENCES)))

    def download_bytes(self) -> int:
        """How much of the weights is not on this machine yet."""
        if self.revision is None:
            return 0
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        missing = [name for name in self._shard_names if not (self.folder / name).is_file()]
        with _hub_errors(self.name):
            urls = (hf_hub_url(self.name, name, revision=self.revision) for name in missing)
            return sum(get_hf_file_metadata(url).size or 0 for url in urls)

    @cached_property
    def _shard_names(self) -> list[str]:
        if (entry := self._entry_point()) is None:
            _refuse_other_formats(self.name, self.folder)
            raise SurgeryError(f"{self.name} has no weights: none of {', '.join(WEIGHTS)}.")
        if not entry.endswith(".json"):
            return [entry]
        self._download([entry])
        weight_map = read_json(self.folder / entry).get("weight_map")
        if not isinstance(weight_map, dict):
            raise SurgeryError(f"{self.name}: {entry} has no weight_map. Download it again.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if Path(shard).name != shard:
                raise SurgeryError(f"{self.name}: {entry} names {shard!r}, which is not in its own folder.")
        return shards

    def _entry_point(self) -> str | None:
        """The file of weights, or the index, that transformers would start from."""
        present = next((name for name in WEIGHTS if (self.folder / name).is_file()), None)
        if self.revision is None or present in (SINGLE_FILE, INDEX):
            return present
        from huggingface_hub import file_exists

        try:
            with _hub_errors(self.name):
                found = (name for name in WEIGHTS if file_exists(self.name, name, revision=self.revision))
                return next(found, None)
        except SurgeryError:
            if present:  # with no network, a pickle that is already here serves
                return present
            raise

    def _download(self, patterns: list[str]) -> None:
        if self.revision is not None:
            from huggingface_hub import snapshot_download

            with _hub_errors(self.name):
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)


def _require_config(name: str, folder: Path) -> None:
    if (folder / CONFIG).is_file():
        return
    _refuse_other_formats(name, folder)
    raise SurgeryError(f"{name} has no {CONFIG}. Give a checkpoint folder or a Hub id as MODEL.")


def _refuse_other_formats(name: str, folder: Path) -> None:
    if (folder / ADAPTER).is_file():
        raise SurgeryError(f"{name} is a LoRA adapter. {MERGE_FIRST}")
    if any(folder.glob("*.gguf")):
        raise SurgeryError(f"{name} holds GGUF files, and as such {QUANTISED}")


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
        raise SurgeryError(
            f"{name} has no {CONFIG} on the Hub. Give a transformers checkpoint, which a GGUF repo is not. "
            f"Is it a LoRA adapter? {MERGE_FIRST}"
        ) from error
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) == 429 or status >= 500:
            raise SurgeryError(
                f"The Hub answered {status} for {name}: it is busy. Try again later."
            ) from error
        raise SurgeryError(
            f"There is no folder {name}, and the Hub answered {error.response.status_code} for that id. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise SurgeryError(
            f"There is no folder {name}, and it could not be fetched from the Hub "
            f"({first_line(error.__cause__ or error)}). Check the spelling and the network."
        ) from error
