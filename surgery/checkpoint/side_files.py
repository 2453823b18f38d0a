"""Everything in an output but its weights and its config: the tokenizer, the licence, our modelling code."""

import shutil
from pathlib import Path

from surgery import modeling
from surgery.architecture import Architecture
from surgery.checkpoint.source import Source, read_json, write_json


def write_side_files(source: Source, converted: Architecture, folder: Path) -> None:
    for path in source.side_files():
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if converted.bundled:
        for path in Path(modeling.__file__).parent.glob("[!_]*.py"):
            shutil.copyfile(path, folder / path.name)
        _name_tokenizer_class(converted, folder / "tokenizer_config.json")


def _name_tokenizer_class(converted: Architecture, path: Path) -> None:
    """An unnamed class is inferred from model_type. Ours would give a generic one, with no BOS or EOS."""
    settings = read_json(path) if path.exists() else {}
    if not settings.get("tokenizer_class") and not converted.config.get("tokenizer_class"):
        write_json(path, settings | {"tokenizer_class": converted.family.tokenizer_class})
