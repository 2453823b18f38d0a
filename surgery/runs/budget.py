"""A conversion to a budget, and what follows it: a quick evaluation, and the form that its engine loads."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from surgery.checkpoint.output import Output, list_files
from surgery.checkpoint.source import Source
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.conversion.planning import ConvertJob
from surgery.conversion.stage import convert_checkpoint, finished_conversion
from surgery.engines.llama_cpp import UNQUANTISED, LlamaCpp
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.exporting.gguf import LlamaCppTools
from surgery.exporting.stage import export_checkpoint
from surgery.provenance import record as provenance
from surgery.provenance.inputs import inputs_of
from surgery.results.conversion import Conversion
from surgery.runs.reuse import output_is_finished
from surgery.settings.publishing import ExportSettings
from surgery.text.fitting import FitText


def convert_to_budget(job: ConvertJob) -> Conversion:
    """A closing step that fails is a warning, unless --max-kl needed it."""
    settings = job.settings
    with job.output.holding():
        export = _own_export(job)
        if settings.engine == LlamaCpp.name:
            try:
                LlamaCppTools.find(None, UNQUANTISED[job.converted.dtype])
            except SurgeryError as error:
                say(f"Warning: this run cannot end in a GGUF file, so export the model afterwards. {error}")
        text = FitText(job.source, settings, Runtime.choose(settings.device, settings.dtype)).data_digest
        inputs = partial(inputs_of, job.source, settings.recorded(), text=text)
        if job.output.may_be_finished and output_is_finished(job.output, [inputs()]):
            say("The conversion had finished.")
            result = finished_conversion(job)
        else:
            drop_export = partial(shutil.rmtree, export) if export else lambda: None
            output = replace(job.output, is_held=True, before_commit=drop_export)
            result = convert_checkpoint(replace(job, output=output, inputs=inputs))
        for done, step in (("evaluated", _with_verdict), ("exported", _with_export)):
            try:
                result = step(result, job)
            except SurgeryError as error:
                fault = f"It is written, but was not {done}. {error}"
                if settings.max_kl and not result.evaluation:
                    raise SurgeryError(f"{fault}\nThe same command goes on from here.") from error
                result = replace(result, warnings=[*result.warnings, fault])
    return result


def _own_export(job: ConvertJob) -> Path | None:
    """The export of the output that is already there. Anything else in its place is refused."""
    suffix = ENGINES[job.settings.engine].export_suffix
    if not suffix or not (path := Path(f"{job.output.path}{suffix}")).exists() or not list_files(path):
        return None
    *before, last = provenance.read_record(path).get("stages") or [{}]
    if last.get("verb") != "export" or before != provenance.read_record(job.output.path).get("stages"):
        raise SurgeryError(
            f"The export would go to {path}, which was not made from {job.output.path}. "
            "Move that away, or change -o."
        )
    return Output.choose(path, job.source.folder, overwrite=True).path


def _with_verdict(result: Conversion, job: ConvertJob) -> Conversion:
    subject = Subject(Source.locate(result.output))
    baseline = Subject.of(provenance.origin(job.source, "`surgery eval --baseline`") or job.source)
    evaluator = prepare_evaluator(subject, job.settings.closing_eval(), baseline=baseline)
    return replace(result, evaluation=evaluator.run(subject))


def _with_export(result: Conversion, job: ConvertJob) -> Conversion:
    """It goes beside the output, which can still be trained."""
    engine, model = ENGINES[job.settings.engine], Source.locate(result.output)
    if (path := engine.export_folder(model.architecture, result.output)) is None:
        return result
    settings = ExportSettings.build({"gguf": isinstance(engine, LlamaCpp), "device": job.settings.device})
    exported = export_checkpoint(model, settings, path, bool(_own_export(job)), dry_run=False)
    return replace(result, exported=exported, serve=result.serve | exported.serve)
