"""Write an output folder atomically, without ever deleting a user's own files. No torch."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from surgery.checkpoint.files import RECORD
from surgery.common.disk import sync
from surgery.common.json_yaml import read_json
from surgery.common.units import format_bytes
from surgery.errors import SurgeryError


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
    is_locked: bool = False  # by the caller, for longer than this is written
    before_commit: Callable[[], None] = lambda: None

    @classmethod
    def choose(cls, path: str | Path, source: Path, overwrite: bool) -> "Output":
        output, source = cls(Path(path).expanduser().resolve(), overwrite), source.resolve()
        if output.path.is_relative_to(source) or source.is_relative_to(output.path):
            raise SurgeryError(
                f"The output {path} is the source, lies inside it or holds it, and the source is never "
                "written to. Choose another folder with -o."
            )
        output._check_replaceable()
        return output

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
        return cls.choose(path, source, overwrite or (verb is not None and verb == continues))

    @property
    def staging(self) -> Path:
        return self._beside("partial")

    @property
    def unfinished(self) -> Path:
        """Where work is kept for --resume. It is deleted once the output is complete."""
        return self._beside("resume")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the output if the block ends without an error."""
        with nullcontext() if self.is_locked else self.locked():
            for leftover in (self._beside("replaced"), self.staging):  # of a killed run
                shutil.rmtree(leftover, ignore_errors=True)
            self._check_replaceable()
            self.staging.mkdir()
            try:
                yield self.staging
                self._commit()
                shutil.rmtree(self.unfinished, ignore_errors=True)
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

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
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it dies with its process."""
        lock_path = self._beside("lock")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_path, blocking=False):
                try:
                    self._put_back()
                    yield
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
            raise SurgeryError(
                f"{self.path} already exists. Change -o to keep it. `run --resume` finishes the recipe "
                "that made it, and --overwrite replaces it."
            )
        written = {RECORD, *read_json(self.path / RECORD).get("files", [])}
        if foreign := [name for name in present if name not in written]:
            raise SurgeryError(
                f"--overwrite would delete {', '.join(foreign[:5])}, which surgery did not write, from "
                f"{self.path}. Move that away, or change -o."
            )

    def _put_back(self) -> None:
        """A run that stopped between its two renames has left the earlier output aside."""
        if (replaced := self._beside("replaced")).exists() and not self.path.exists():
            replaced.rename(self.path)

    def _commit(self) -> None:
        for name in list_files(self.staging):
            sync(self.staging / name)
        self._check_replaceable()
        self.before_commit()
        replaced = self._beside("replaced")
        try:
            if self.path.exists():
                self.path.rename(replaced)
            self.staging.rename(self.path)
        finally:
            self._put_back()
        shutil.rmtree(replaced, ignore_errors=True)
