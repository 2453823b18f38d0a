"""What follows a conversion to a budget: a quick evaluation, and the form that its engine loads."""

from dataclasses import replace

from surgery.checkpoint.source import Source
from surgery.conversion.planning import Plan
from surgery.errors import SurgeryError
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.exporting.engines import export_folder
from surgery.exporting.stage import export_checkpoint
from surgery.results.conversion import Conversion
from surgery.settings.measuring import EvalSettings
from surgery.settings.publishing import ExportSettings


def close_budget(result: Conversion, plan: Plan) -> Conversion:
    """A step that fails is a warning, since the model is still worth having."""
    for done, step in (("evaluated", _with_verdict), ("exported", _with_export)):
        try:
            result = step(result, plan)
        except SurgeryError as error:
            warning = f"It is written, but was not {done}. {error}"
            result = replace(result, warnings=[*result.warnings, warning])
    return result


def _with_verdict(result: Conversion, plan: Plan) -> Conversion:
    shared = plan.settings.model_dump(include={"max_kl", "context", "cache_dtype", "device", "dtype"})
    settings = EvalSettings.build(shared | {"baseline": plan.source.name, "quick": True})
    subject = Subject(Source.locate(result.output))
    return replace(result, evaluation=prepare_evaluator(subject, settings).run(subject))


def _with_export(result: Conversion, plan: Plan) -> Conversion:
    """It goes beside the output, which can still be trained."""
    engine, model = plan.settings.engine, Source.locate(result.output)
    if engine is None or (path := export_folder(model.architecture, engine, result.output)) is None:
        return result
    settings = ExportSettings.build({"gguf": engine == "llama.cpp", "device": plan.settings.device})
    exported = export_checkpoint(model, settings, path, plan.output.overwrite, dry_run=False)
    return replace(result, exported=exported, serve=result.serve | exported.serve)
