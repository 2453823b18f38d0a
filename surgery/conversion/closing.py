"""What follows a conversion to a budget: a quick evaluation, and the form that its engine loads."""

from dataclasses import replace

from surgery.checkpoint.source import Source
from surgery.conversion.planning import ConvertJob
from surgery.engines.llama_cpp import LlamaCpp
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.exporting.stage import export_checkpoint
from surgery.results.conversion import Conversion
from surgery.settings.measuring import EvalSettings
from surgery.settings.publishing import ExportSettings


def close_budget(result: Conversion, job: ConvertJob) -> Conversion:
    """A step that fails is a warning, since the model is still worth having."""
    for done, step in (("evaluated", _with_verdict), ("exported", _with_export)):
        try:
            result = step(result, job)
        except SurgeryError as error:
            warning = f"It is written, but was not {done}. {error}"
            result = replace(result, warnings=[*result.warnings, warning])
    return result


def _with_verdict(result: Conversion, job: ConvertJob) -> Conversion:
    shared = job.settings.model_dump(include={"max_kl", "context", "cache_dtype", "device", "dtype"})
    settings = EvalSettings.build(shared | {"baseline": job.source.name, "quick": True})
    subject = Subject(Source.locate(result.output))
    return replace(result, evaluation=prepare_evaluator(subject, settings).run(subject))


def _with_export(result: Conversion, job: ConvertJob) -> Conversion:
    """It goes beside the output, which can still be trained."""
    engine, model = ENGINES[job.settings.engine], Source.locate(result.output)
    if (path := engine.export_folder(model.architecture, result.output)) is None:
        return result
    settings = ExportSettings.build({"gguf": isinstance(engine, LlamaCpp), "device": job.settings.device})
    exported = export_checkpoint(model, settings, path, job.output.overwrite, dry_run=False)
    return replace(result, exported=exported, serve=result.serve | exported.serve)
