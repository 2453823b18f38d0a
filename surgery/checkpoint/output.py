"""Write an output folder atomically, without ever deleting a user's own files. No torch."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from surgery.checkpoint.files import RECORD
from surgery.common.digests import files_digest, sampled_digest
from surgery.common.disk import sync
from surgery.common.json_yaml import read_json, write_json
from surgery.common.units import format_bytes
from surgery.errors import SurgeryError

SWEEP_POINTS = "points.json"
STAGE_PREFIX = "stage-"  # of the folders of a recipe's earlier models


def checksum(path: Path) -> str:
    return (sampled_digest if path.suffix in (".safetensors", ".gguf") else files_digest)([path])[:16]


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def list_files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def default_output(source: Path, name: str) -> Path:
    """`name` in the current folder, or beside the source when the current folder is inside it."""
    return source.parent / name if Path.cwd().is_relative_to(source) else Path(name)


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    is_held: bool = False  # by the caller, through `holding`
    before_commit: Callable[[], None] = lambda: None
    may_be_finished: bool = False  # by this very command, which then has only its closing steps left

    @classmethod
    def choose(
        cls, path: str | Path, source: Path, overwrite: bool, closes: bool = False, resume: bool = False
    ) -> "Output":
        """A command that `closes` has steps after the writing, and goes on with them if it was cut off."""
        output = cls(Path(path).expanduser().resolve(), overwrite)
        output.require_apart(source)
        if closes and (output.path / RECORD).is_file() and (resume or output.unfinished.exists()):
            output = replace(output, may_be_finished=True)
        if overwrite or not output.may_be_finished:
            output._check_replaceable()
        return output

    def require_apart(self, source: Path) -> None:
        if self.path.is_relative_to(source := source.resolve()) or source.is_relative_to(self.path):
            raise SurgeryError(
                f"The output {self.path} is the source, lies inside it or holds it, and the source is never "
                "written to. Choose another folder with -o."
            )

    @classmethod
    def for_report(
        cls, path: str | Path, source: Path, overwrite: bool, continues: str | None = None
    ) -> "Output":
        """A report never replaces a model. One that the verb `continues` wrote needs no `overwrite`."""
        record = Path(path).expanduser() / RECORD
        verb = read_json(record).get("report", "") if record.is_file() else None
        if verb == "":
            raise SurgeryError(
                f"{path} holds a model, which a report never replaces. Choose another folder with -o."
            )
        output = cls.choose(path, source, overwrite or (verb is not None and verb == continues))
        if not overwrite:
            output.refuse_other_work([SWEEP_POINTS] if continues else [])
        return output

    @property
    def staging(self) -> Path:
        return self._beside("partial")

    @property
    def unfinished(self) -> Path:
        """Where work is saved. It is deleted once the command is complete."""
        return self._beside("resume")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the output if the block ends without an error."""
        with nullcontext() if self.is_held else self.holding():
            for leftover in (self._beside("replaced"), self.staging):  # of a killed run
                shutil.rmtree(leftover, ignore_errors=True)
            self._check_replaceable()
            self.staging.mkdir()
            try:
                yield self.staging
                self._commit()
                for path in self.unfinished.iterdir():  # the folder stays, to say that steps may be left
                    _remove(path)
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    def refuse_other_work(self, own: Collection[str] = ()) -> None:
        """Finishing would delete what another kind of command has saved. `own` names states and stages."""
        names = (
            re.search(rf"{STAGE_PREFIX}\d+|^\w+\.json$", path.name) for path in self.unfinished.glob("*")
        )
        if any(name[0] not in own for name in names if name):
            raise SurgeryError(
                f"{self.unfinished} holds the unfinished work of another command. Give another -o to keep "
                "it, or use --overwrite alone to discard it."
            )

    def discard_work(self) -> None:
        """But for that of a recipe's earlier stages. What names a save goes before the save."""
        for path in sorted(self.unfinished.glob("*"), key=lambda path: path.suffix != ".json"):
            if STAGE_PREFIX not in path.name:
                _remove(path)

    def require_space(self, needed: int, saved: str | None = None) -> None:
        """Refuses now what would fill the disk later. Unfinished work that matches `saved` counts as free."""
        if saved:
            needed -= sum(path.stat().st_size for path in self.unfinished.glob(saved))
        free = shutil.disk_usage(next(folder for folder in self.path.parents if folder.exists())).free
        if free < needed:
            raise SurgeryError(
                f"{self.path} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
                "Free some space, or choose another disk with -o."
            )

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Locks it for a whole command. The operating system holds the lock, so it dies with its process."""
        lock_path = self._beside("lock")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_path, blocking=False):
                try:
                    self._put_back()
                    yield
                    shutil.rmtree(self.unfinished, ignore_errors=True)
                finally:
                    lock_path.unlink(missing_ok=True)
        except Timeout as error:
            raise SurgeryError(f"Another run is writing {self.path}. Wait for it, or change -o.") from error
        except OSError as error:
            raise SurgeryError(
                f"Could not write {self.path}: {error}. Check the disk's free space and permissions, "
                "then run again. Any earlier output is unchanged."
            ) from error

    def _check_replaceable(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise SurgeryError(f"The output {self.path} is a file. Choose a folder with -o.")
        present = list_files(self.path)
        if not present:
            return
        if RECORD not in present:
            raise SurgeryError(
                f"{self.path} already exists and is not an earlier output, so not even --overwrite replaces "
                "it. Choose another folder with -o."
            )
        if not self.overwrite:
            raise SurgeryError(f"{self.path} already exists. Change -o to keep it, or add --overwrite.")
        record = read_json(self.path / RECORD)
        written, checksums = {RECORD, *record.get("files", [])}, record.get("checksums", {})
        foreign = [name for name in present if name not in written]
        changed = [
            name for name in checksums.keys() & present if checksums[name] != checksum(self.path / name)
        ]
        for names, which in ((foreign, "surgery did not write"), (sorted(changed), "has been changed")):
            if names:
                raise SurgeryError(
                    f"--overwrite would delete {', '.join(names[:5])}, which {which}, from {self.path}. "
                    "Move that away, or change -o."
                )

    def _put_back(self) -> None:
        """A run that stopped between its two renames has left the earlier output aside."""
        if (replaced := self._beside("replaced")).exists() and not self.path.exists():
            replaced.rename(self.path)

    def _commit(self) -> None:
        names, record = list_files(self.staging), self.staging / RECORD
        checksums = {name: checksum(self.staging / name) for name in names if name != RECORD}
        write_json(record, read_json(record) | {"checksums": checksums})
        for name in names:
            sync(self.staging / name)
        self._check_replaceable()
        self.unfinished.mkdir(exist_ok=True)
        self.before_commit()
        replaced = self._beside("replaced")
        try:
            if self.path.exists():
                self.path.rename(replaced)
            self.staging.rename(self.path)
        finally:
            self._put_back()
        shutil.rmtree(replaced, ignore_errors=True)
