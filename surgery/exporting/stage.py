"""The export stage. It refuses what it can from the config, before it reads any weights."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from surgery.checkpoint.files import CONFIG, LICENCES
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import copy_side_files
from surgery.checkpoint.source import Source
from surgery.common.json_yaml import read_json, write_json
from surgery.common.runtime import Runtime
from surgery.engines.base import Serving
from surgery.engines.llama_cpp import UNQUANTISED, LlamaCpp, server_command
from surgery.engines.registry import serve_commands
from surgery.engines.stock_forms import find_route
from surgery.errors import SurgeryError
from surgery.exporting.check import COMPARED_TOKENS, KL_CEILING, checked_length
from surgery.exporting.gguf import LlamaCppTools
from surgery.exporting.stock import write_stock
from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.registry import TARGETS
from surgery.inference.costs import ModelSize, Work
from surgery.provenance import record as provenance
from surgery.provenance.job import Job
from surgery.reporting.card import write_provenance
from surgery.results.export import Export
from surgery.settings.publishing import ExportSettings


def export_checkpoint(
    source: Source, settings: ExportSettings, path: str | Path | None, overwrite: bool, dry_run: bool
) -> Export:
    started, model, name = time.perf_counter(), source.architecture, Path(source.name).name
    route, quant = find_route(model), (settings.quant or UNQUANTISED[model.dtype]).upper()
    if route.model_type is None:
        raise SurgeryError(f"{source.name} has no stock architecture. {route.obstacle}")
    if not (settings.gguf or model.bundled):
        raise SurgeryError(f"{source.name} is stock {model.family.title} already. For llama.cpp, add --gguf.")
    form = LlamaCpp().require(model) if settings.gguf else route.model_type
    tools = LlamaCppTools.find(settings.llama_cpp, quant) if settings.gguf else None
    path = path or default_output(source.folder, f"{name}-{'gguf' if tools else 'stock'}")
    output, runtime = Output.choose(path, source.folder, overwrite), Runtime.choose(settings.device)
    if not overwrite:
        output.refuse_other_work()
    gguf = f"{name}-{quant}.gguf" if tools else None
    result = Export(source.name, str(output.path), form, gguf and str(output.path / gguf), [], 0)
    # On disk at the fullest moment: any stock form, and a GGUF file before and after it is corrected.
    copies = (1 if model.bundled else 0) + (2 if gguf else 0)
    if dry_run:
        return replace(
            result, estimate=_work(source, copies).estimate(runtime), seconds=time.perf_counter() - started
        )
    output.require_space(TensorReader(source).total_bytes * copies)
    with output.writing() as folder:
        with TemporaryDirectory(dir=folder) as scratch:
            stock = Path(scratch) if gguf else folder
            gaps = write_stock(source, form, stock, runtime) if model.bundled else []
            if tools and gguf:
                target = TARGETS[form] if model.bundled else ExportTarget
                if model.bundled:
                    write_json(stock / CONFIG, target.for_converter(read_json(stock / CONFIG)))
                tools.convert(stock if model.bundled else source.folder, source, target, quant, folder / gguf)
                copy_side_files(source, folder, LICENCES)
        context = provenance.recorded_context(source) or model.context(None)
        serving = Serving(context, provenance.cache_dtype(source), any(gap.kl > KL_CEILING for gap in gaps))
        stage = {
            "settings": settings.model_dump(include={"gguf", "quant"}, exclude_defaults=True),
            "model_type": form,
            "gguf": gguf,
            "gaps": list(map(asdict, gaps)),
            "needs_float32": serving.needs_float32,
            "serve": _serve(source, "MODEL", gguf, serving),
        }
        write_provenance(folder, Job(source, output), "export", stage)
    serve = _serve(source, result.output, result.gguf, serving)
    return replace(result, gaps=gaps, serve=serve, seconds=time.perf_counter() - started)


def _work(source: Source, copies: int) -> Work:
    size = ModelSize.of(source.architecture)
    work = Work(source.download_bytes(), copies * size.stored_bytes, disk_traffic=copies * size.stored_bytes)
    if source.architecture.bundled:  # the check runs both models, in two dtypes, one at a time
        work.device_memory = 4 * (
            size.parameters + 5 * COMPARED_TOKENS * size.head // source.architecture.hidden
        )
        work.disk_traffic += 4 * work.device_memory
        work.float32_flops = 4 * size.flops(checked_length(source.architecture))
    return work


def _serve(source: Source, folder: str, gguf: str | None, serving: Serving) -> dict[str, list[str]]:
    if gguf:
        return {LlamaCpp.name: [server_command(source.architecture, gguf, serving)]}
    return serve_commands(source.architecture, folder, serving, exported=True)
