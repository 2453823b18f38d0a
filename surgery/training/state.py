"""Save and restore a run. Tensors are saved unsharded, so any number of processes can resume."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from safetensors import SafetensorError, safe_open

from surgery.checkpoint.output import sync
from surgery.checkpoint.unfinished import StateFile, noted_runtimes
from surgery.checkpoint.writer import ShardWriter
from surgery.common.progress import say
from surgery.data.corpus import Corpus
from surgery.results.training import HeldOut
from surgery.settings.fields import weighted_sources
from surgery.training.distributed import Distributed
from surgery.training.logger import LOG
from surgery.training.optimiser import Optimiser
from surgery.training.plan import STATE, TrainingPlan
from surgery.training.stream import Mixture, Position

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Saved:
    step: int
    progress: float  # along the schedule, which --max-time can compress
    before: HeldOut
    relative_rate: float
    positions: list[Position]  # in each text

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Saved":
        positions = saved.get("positions") or [saved["position"]]  # the first release read one text
        before, rate = HeldOut(**saved["before"]), saved["relative_rate"]
        return cls(saved["step"], saved["progress"], before, rate, [Position(**each) for each in positions])


class TrainingState:
    def __init__(self, plan: TrainingPlan, stream: Mixture, distributed: Distributed) -> None:
        self._folder, self._distributed = plan.output.unfinished, distributed
        self._text_format, self.runtimes = plan.text_format, [distributed.runtime.label]
        identity = distributed.from_main(lambda: _identity(plan, stream))
        self._state = StateFile(self._folder / STATE, FORMAT_VERSION, identity)
        self.latest: Saved | None = None
        if not distributed.from_main(self._state.path.is_file):
            return
        if not plan.resume:
            say("Starting again. To go on from the last save, interrupt this run now and add --resume.")
            return
        try:
            state = self._state.read()
            self.latest, self._tensors = Saved.from_json(state["saved"]), self._folder / state["folder"]
            self.runtimes = noted_runtimes(state, distributed.runtime.label, "the saved steps")
        except (KeyError, TypeError, FileNotFoundError) as error:
            raise self._state.damaged(error) from error

    def restore(self, optimiser: Optimiser) -> None:
        assert self.latest is not None
        try:
            shards = [
                safe_open(path, framework="pt", backend="pread")
                for path in self._tensors.glob("*.safetensors")
            ]
            holders = {name: shard for shard in shards for name in shard.offset_keys()}
            optimiser.restore(lambda name: holders[name].get_tensor(name), self.latest.step)
            if self._distributed.is_main:
                shutil.copyfile(self._tensors / LOG, self._folder / LOG)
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
                saved=asdict(saved), folder=folder.name, text_format=self._text_format, runtimes=self.runtimes
            )
            for earlier in set(self._folder.glob("step-*")) - {folder}:
                shutil.rmtree(earlier)
        else:
            list(tensors)
        self.latest = saved


def _identity(plan: TrainingPlan, stream: Mixture) -> dict[str, Any]:
    """Models and text are identified by their content, so they may move."""
    corpora = [Corpus(data, weight=weight) for data, weight in weighted_sources(plan.settings.data)]
    return plan.recorded() | {
        "model": plan.model.digest[:16],
        "teacher": plan.teacher and plan.teacher.digest[:16],
        "tokenizer or chat template": plan.model.tokenizer_digest[:16] if plan.text_format > 1 else None,
        "data": stream.opening_digest,
        "data bytes": sum(corpus.size_on_disk() or 0 for corpus in corpora) or None,
        "data weights": [corpus.weight for corpus in corpora] if len(corpora) > 1 else None,
    }
