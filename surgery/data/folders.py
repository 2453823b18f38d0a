"""Choose the files of a folder that hold its text, and the split that a command takes. No torch."""

import re
from itertools import chain
from pathlib import Path

from surgery.data.files import FORMATS, format_of
from surgery.data.rows import Omissions
from surgery.errors import SurgeryError

# The words by which the Hub finds a data set's splits in its paths.
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
# What `save_to_disk` and `Dataset.map` leave beside the rows.
BOOKKEEPING = re.compile(r"(state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow")


def data_files(folder: Path) -> list[Path]:
    """Hidden files and a data set's own README and licence are not its text."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.stem.upper() not in ("README", "LICENSE", "LICENCE")
    ]


def files_of_split(folder: Path, wanted: str, omitted: Omissions) -> list[Path]:
    by_split: dict[str | None, list[Path]] = {}
    for path in data_files(folder):
        if not BOOKKEEPING.fullmatch(path.name):
            by_split.setdefault(_split_of(path, folder), []).append(path)
    named = sorted(filter(None, by_split))
    # One such word among other files may be chance, so the unnamed files are dropped only beside two splits.
    chosen = by_split.get(wanted, []) + ([] if wanted in named and len(named) > 1 else by_split.get(None, []))
    if not chosen and len(named) > 1:
        raise SurgeryError(
            f"{folder} has no {wanted} split, only {' and '.join(named)}. Give the files of one as --data."
        )
    chosen = sorted(chosen or chain(*by_split.values()))
    if others := sorted({*chain(*by_split.values())} - {*chosen}):
        omitted.add(f"Files outside the {wanted} split were left out", lambda: str(others[0]), len(others))
    return chosen


def _split_of(path: Path, folder: Path) -> str | None:
    """Source code has no splits, whatever its files are called."""
    if format_of(path) in {*FORMATS, ".txt", ".raw", ".tokens"}:
        for part in path.relative_to(folder).parts:
            for split, words in SPLIT_WORDS.items():
                if re.search(rf"(^|[-._ 0-9])({words})($|[-._ 0-9])", part.lower()):
                    return split
    return None
