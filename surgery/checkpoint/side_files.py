"""Everything in an output but its weights and its config: the tokenizer, the licence, our modelling code."""

import shutil
from pathlib import Path

from surgery import modeling
from surgery.architecture.model import Architecture
from surgery.checkpoint.files import TOKENIZER_CONFIG
from surgery.checkpoint.source import Source
from surgery.common.json_yaml import read_json, write_json


def copy_side_files(source: Source, folder: Path, patterns: tuple[str, ...] = ("*",)) -> None:
    for path in source.side_files():
        if any(map(path.match, patterns)):
            copy = folder / path.relative_to(source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def write_side_files(source: Source, converted: Architecture, folder: Path) -> None:
    copy_side_files(source, folder)
    if converted.bundled:
        for path in Path(modeling.__file__).parent.glob("[!_]*.py"):
            shutil.copyfile(path, folder / path.name)
    if converted.bundled and not source.architecture.bundled:
        _name_tokenizer_class(source, folder / TOKENIZER_CONFIG)


def _name_tokenizer_class(source: Source, path: Path) -> None:
    """transformers chooses the class by model_type too. With ours, it could give other ids, or no EOS."""
    settings, architecture = read_json(path) if path.exists() else {}, source.architecture
    named = settings.get("tokenizer_class") or architecture.config.get("tokenizer_class")
    if architecture.family.tokenizer_class:
        chosen = named or architecture.family.tokenizer_class
    else:
        from surgery.checkpoint.tokenizer import load_tokenizer

        chosen = type(load_tokenizer(source)).__name__
    if chosen != named:
        write_json(path, settings | {"tokenizer_class": chosen})
