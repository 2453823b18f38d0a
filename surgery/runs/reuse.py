"""Decide which of a recipe's stages have finished with the inputs that it has now. No torch."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from surgery.checkpoint.files import RECORD
from surgery.checkpoint.output import Output
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError
from surgery.provenance import migrations
from surgery.provenance import record as provenance
from surgery.provenance.inputs import Inputs, differences
from surgery.provenance.unfinished import KEEP_IT


def output_is_finished(output: Output, wanted: Iterable[Inputs]) -> bool:
    """Whether its last stages had those inputs. Another output may only be overwritten."""
    if not (output.path / RECORD).is_file():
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
        raise SurgeryError(f"{output.path} already exists, and {cause}. Write to another folder to keep it.")
    return False


def stage_is_finished(output: Output, model: Source, wanted: Callable[[], Inputs]) -> bool:
    """Of a stage whose model only a later stage reads."""
    if not (output.path / RECORD).is_file():
        return False
    stage, inputs = provenance.read_record(output.path)["stages"][-1], wanted()
    changes = differences(migrations.finished_stage(stage, provenance.describe_source(model), inputs), inputs)
    if changes and not any(output.unfinished.glob("*.json")):  # or a later run had begun it again
        raise SurgeryError(f"The unfinished run in {output.path.parent} differs in {changes}. {KEEP_IT}")
    return not changes


def drop_work(later: list[Output]) -> None:
    """All that these stages have saved. The last one's lies beside the earlier stages' models."""
    *between, last = later
    doomed = [path for output in between for path in (output.path / RECORD, output.path, output.unfinished)]
    doomed += [
        path for path in sorted(last.unfinished.glob("*"), key=Path.is_dir) if "stage-" not in path.name
    ]
    for path in doomed:  # what names a save goes before the save
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
