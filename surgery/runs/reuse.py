"""Decide which of a recipe's stages have finished with the inputs that it has now."""

import shutil
from contextlib import suppress
from pathlib import Path

from surgery.checkpoint.source import RECORD, Source
from surgery.checkpoint.unfinished import KEEP_IT, differences
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.provenance.inputs import MODEL_KEYS, NOT_INPUTS, chain_differences, model_inputs, recorded_inputs
from surgery.runs.planning import StagePlan, inputs_beside_model, model_of
from surgery.training.plan import TrainingPlan


def output_is_finished(plans: list[StagePlan]) -> bool:
    """Whether only the stages after the last model are left. Another output may only be overwritten."""
    output = plans[-1].output
    if not (output.path / RECORD).is_file():
        return False
    if saved := recorded_inputs(output.path, len(plans)):
        wanted = list(map(inputs_beside_model, plans))
        if not (
            changes := chain_differences(saved, [model_inputs(model_of(plans[0])) | wanted[0], *wanted[1:]])
        ):
            return True
        cause = f"differs in {changes}"
    else:
        cause = "does not record these stages, though `surgery eval` and `surgery push` take it"
    if not output.overwrite:
        raise SurgeryError(f"{output.path} already exists, and {cause}. Give another -o to keep it.")
    return False


def stage_is_finished(plan: StagePlan) -> bool:
    """Of an intermediate stage, whose plan has its real model."""
    folder = plan.output.path
    if not (folder / RECORD).is_file():
        return False
    if saved := recorded_inputs(folder, 1):
        changes = differences(saved[0], model_inputs(model_of(plan)) | inputs_beside_model(plan))
    else:
        changes = _released_differences(plan, Source.locate(folder))
    if changes and not any(plan.output.unfinished.glob("*.json")):  # or a later run had begun it again
        raise SurgeryError(f"The unfinished run in {folder.parent} differs in {changes}. {KEEP_IT}")
    return not changes


def drop_work(later: list[StagePlan]) -> None:
    """All that these stages have saved. The last one's lies beside the earlier stages' models."""
    *between, last = later
    doomed = [
        path
        for plan in between
        for path in (plan.output.path / RECORD, plan.output.path, plan.output.unfinished)
    ]
    doomed += [
        path
        for path in sorted(last.output.unfinished.glob("*"), key=Path.is_dir)
        if "stage-" not in path.name
    ]
    for path in doomed:  # what names a save goes before the save
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _released_differences(plan: StagePlan, made: Source) -> str:
    """The first release named a stage's model by its path, so what the stage copied from it is compared."""
    from surgery.checkpoint.reader import TensorReader
    from surgery.common.runtime import Runtime
    from surgery.data.format1 import open_corpora
    from surgery.text.fitting import choose_text
    from surgery.training.text import open_mixture

    (*history, stage), model = provenance.earlier_stages(made), model_of(plan)
    wanted = plan.recorded() if isinstance(plan, TrainingPlan) else plan.settings.recorded()
    saved, wanted = (
        {k: v for k, v in each.items() if k not in NOT_INPUTS - {"teacher"}}
        for each in (stage["settings"], wanted)
    )
    if changes := differences(saved | stage["source"], wanted | provenance.describe_source(model)):
        return changes

    theirs, ours, family = TensorReader(model), TensorReader(made), model.architecture.family
    layers = [None, *range(model.architecture.layers)] * (saved.get("train") != "all")
    changeable = f".{family.attention}.", f".{family.mlp_output}."
    copied = (
        n
        for layer in layers
        for n in theirs.names(layer)
        if len(theirs.shape(n)) > 1 and not any(map(n.__contains__, changeable))
    )
    if history != provenance.earlier_stages(model) or not all(
        n in ours and ours.read(n).equal(theirs.read(n)) for n in copied
    ):
        return MODEL_KEYS[0]
    if (reported := stage.get("training") or stage.get("calibration")) and bool(plan.settings.data) != bool(
        stage["settings"].get("data")
    ):
        return "the text"
    if not (reported and plan.settings.data):
        return ""
    if isinstance(plan, TrainingPlan):
        same = open_mixture(plan, *open_corpora(model, plan.settings, 1)).has_prefix(reported["data_sha256"])
    else:
        same = choose_text(model, plan.settings, Runtime.choose("cpu"), 1).digest == reported["data_sha256"]
    return "" if same else "the text"
