"""Save and restore a run. Tensors are saved unsharded, so any number of processes can resume."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from surgery.checkpoint.writer import ShardWriter
from surgery.common.digests import files_digest
from surgery.common.disk import sync
from surgery.data.corpus import Corpus
from surgery.provenance import migrations
from surgery.provenance.inputs import Inputs, inputs_of
from surgery.provenance.unfinished import TRAINING_STATE, StateFile, noted_runtimes
from surgery.results.training import HeldOut
from surgery.settings.fields import weighted_sources
from surgery.training.distributed import Distributed
from surgery.training.logger import LOG
from surgery.training.optimiser import Optimiser
from surgery.training.plan import TrainingJob
from surgery.training.stream import Mixture, Position

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Saved:
    step: int
    progress: float  # along the schedule, which --max-time can compress
    before: HeldOut
    relative_rate: float
    positions: list[Position]  # in each text
    folder: str = ""  # of its tensors
    checksum: str = ""
    runtimes: list[str] = field(default_factory=list)


class TrainingState:
    def __init__(self, job: TrainingJob, stream: Mixture, distributed: Distributed) -> None:
        self._folder, self._distributed = job.output.unfinished, distributed
        self.runtimes = [distributed.runtime.label]
        inputs = distributed.from_main(lambda: _inputs(job, stream))
        self._state = StateFile(self._folder / TRAINING_STATE, FORMAT_VERSION, Saved, inputs)
        self.latest: Saved | None = None
        if not distributed.from_main(self._state.path.is_file):
            return
        self.latest = saved = self._state.read(
            lambda found: migrations.training_state(found, job.source, job.teacher, inputs)
        )
        self.runtimes = noted_runtimes(
            self.latest.runtimes, distributed.runtime.label, "the saved steps", job.resume
        )
        if saved.checksum and saved.checksum != distributed.from_main(lambda: self._checksum(saved.folder)):
            raise self._state.damaged(ValueError("its tensors do not match their checksum"))

    def restore(self, optimiser: Optimiser) -> None:
        assert self.latest is not None
        folder = self._folder / self.latest.folder
        try:
            shards = [safe_open(path, "pt", backend="pread") for path in folder.glob("*.safetensors")]
            holders = {name: shard for shard in shards for name in shard.offset_keys()}
            optimiser.restore(lambda name: holders[name].get_tensor(name), self.latest.step)
            if self._distributed.is_main:
                shutil.copyfile(folder / LOG, self._folder / LOG)
        except (SafetensorError, KeyError, FileNotFoundError) as error:
            raise self._state.damaged(error) from error

    def save(self, saved: Saved, optimiser: Optimiser) -> None:
        tensors = self._distributed.gathered(optimiser.state())
        if self._distributed.is_main:
            # A fresh name, since a run that starts again may reach the step of the save that it replaces.
            folder = Path(mkdtemp(prefix=f"step-{saved.step}-", dir=self._folder))
            with ShardWriter(folder) as writer:
                for name, tensor in tensors:
                    writer.add(name, tensor)
            sync(shutil.copyfile(self._folder / LOG, folder / LOG))
            self._state.write(
                replace(
                    saved, folder=folder.name, checksum=self._checksum(folder.name), runtimes=self.runtimes
                )
            )
            for earlier in set(self._folder.glob("step-*")) - {folder}:
                shutil.rmtree(earlier)
        else:
            list(tensors)
        self.latest = saved

    def _checksum(self, folder: str) -> str:
        return files_digest(sorted((self._folder / folder).glob("*.safetensors")), xxh3_128)


def _inputs(job: TrainingJob, stream: Mixture) -> Inputs:
    """The text is known by its size and its first chunk here, and by each later chunk as that is reached."""
    corpora = [Corpus(data, weight=weight) for data, weight in weighted_sources(job.settings.data)]
    sizes = {
        "data bytes": sum(corpus.size_on_disk() or 0 for corpus in corpora) or None,
        "data weights": [corpus.weight for corpus in corpora] if len(corpora) > 1 else None,
    }
    return inputs_of(job.source, job.recorded() | sizes, job.teacher, stream.opening_digest)
