"""Decide which of a recipe's stages have finished with the inputs that it has now. No torch."""

import shutil
from collections.abc import Callable, Iterable

from surgery.checkpoint.files import RECORD
from surgery.checkpoint.output import Output
from surgery.errors import SurgeryError
from surgery.provenance import migrations
from surgery.provenance import record as provenance
from surgery.provenance.inputs import Inputs, differences
from surgery.provenance.job import Job
from surgery.provenance.unfinished import FIT_STATE, KEEP_IT, TRAINING_STATE
from surgery.runs.planning import StageJob
from surgery.training.plan import TrainingJob


def output_is_finished(output: Output, wanted: Iterable[Inputs]) -> bool:
    """Whether its last stages had those inputs. Another output may only be overwritten."""
    if not output.may_be_finished:
        return False
    wanted = list(wanted)
    stages = provenance.read_record(output.path).get("stages", [])[-len(wanted) :]
    if len(saved := [stage["inputs"] for stage in stages if "inputs" in stage]) < len(wanted):
        cause = "does not record these stages, though `surgery eval` and `surgery push` take it"
    elif changes := next(filter(None, map(differences, saved, wanted)), None):
        cause = f"differs in {changes}"
    else:
        return True
    if not output.overwrite:
        raise SurgeryError(f"{output.path} already exists, and {cause}. Change -o, or add --overwrite.")
    return False


def stage_is_finished(job: Job, wanted: Callable[[], Inputs]) -> bool:
    """Of a stage whose model only a later stage reads."""
    output = job.output
    if not (output.path / RECORD).is_file():
        return False
    stage, inputs = provenance.read_record(output.path)["stages"][-1], wanted()
    changes = differences(migrations.finished_stage(stage, job.source, inputs), inputs)
    is_begun_again = any(output.unfinished.glob("*.json"))
    if changes and not (job.may_discard or is_begun_again):
        raise SurgeryError(f"The unfinished run in {output.path.parent} differs in {changes}. {KEEP_IT}")
    return not changes


def drop_work(later: list[Output]) -> None:
    """All that these stages have saved. The last one's lies beside the earlier stages' models."""
    *between, last = later
    for output in between:
        (output.path / RECORD).unlink(missing_ok=True)  # first, since it says that the stage has finished
        for folder in (output.path, output.unfinished):
            shutil.rmtree(folder, ignore_errors=True)
    last.discard_work()


def refuse_other_work(jobs: dict[int, StageJob]) -> None:
    last = jobs[max(jobs)]
    own = {job.output.path.name for job in jobs.values() if job is not last}
    if isinstance(last, TrainingJob) or last.settings.calibrates:
        own.add(TRAINING_STATE if isinstance(last, TrainingJob) else FIT_STATE)
    if not last.may_discard:
        last.output.refuse_other_work(own)
