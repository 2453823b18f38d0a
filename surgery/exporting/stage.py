"""The export stage. It refuses what it can from the config, before it reads any weights."""

import shutil
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surgery.architecture.cache_size import DEFAULT_CONTEXT
from surgery.checkpoint.output import Output, default_output
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import copy_side_files
from surgery.checkpoint.source import CONFIG, LICENCES, Source
from surgery.common.json_yaml import read_json, write_json
from surgery.common.runtime import Runtime
from surgery.errors import SurgeryError
from surgery.exporting.engines import llama_server_command, require_engine, serve_commands
from surgery.exporting.gguf import UNQUANTISED, LlamaCpp
from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.registry import TARGETS, find_route
from surgery.provenance import record as provenance
from surgery.results.export import Export
from surgery.settings.publishing import ExportSettings


def export_checkpoint(
    source: Source, settings: ExportSettings, path: str | Path | None, overwrite: bool, dry_run: bool
) -> Export:
    started, model, name = time.perf_counter(), source.architecture, Path(source.name).name
    route, quant = find_route(model), (settings.quant or UNQUANTISED[model.dtype]).upper()
    if route.model_type is None:
        raise SurgeryError(f"{source.name} has no stock architecture. {route.obstacle}")
    if settings.gguf:
        route = replace(route, model_type=require_engine(model, "llama.cpp"))
    elif not model.bundled:
        raise SurgeryError(f"{source.name} is stock {model.family.title} already. For llama.cpp, add --gguf.")
    assert route.model_type is not None
    llama_cpp = LlamaCpp.find(settings.llama_cpp, quant) if settings.gguf else None
    path = path or default_output(source.folder, f"{name}-{'gguf' if llama_cpp else 'stock'}")
    output = Output.choose(path, source.folder, overwrite)
    gguf = f"{name}-{quant}.gguf" if llama_cpp else None

    file = str(output.path / gguf) if gguf else None

    from surgery.exporting.costs import estimate_export
    from surgery.exporting.stock import write_stock

    runtime = Runtime.choose(settings.device)
    copies = 2 + model.bundled if gguf else 1
    if dry_run:
        cost = estimate_export(source, copies, runtime)
        return Export(
            source.name, str(output.path), route.model_type, file, [], time.perf_counter() - started, cost
        )
    output.require_space(TensorReader(source).total_bytes * copies)
    with output.writing() as folder, TemporaryDirectory(dir=folder) as scratch:
        stock = Path(scratch) if gguf else folder
        gaps = write_stock(source, route.model_type, stock, runtime) if model.bundled else []
        if llama_cpp and gguf:
            target = TARGETS[route.model_type] if model.bundled else ExportTarget
            if model.bundled:
                write_json(stock / CONFIG, target.for_converter(read_json(stock / CONFIG)))
            corrected = partial(target.corrected_gguf, model)
            llama_cpp.convert(
                stock if gaps else source.folder,
                model.dtype,
                corrected,
                target.converter_flags,
                quant,
                folder / gguf,
                stock,
            )
            _check_gguf(llama_cpp, folder / gguf, source)
            copy_side_files(source, folder, LICENCES)
        shutil.rmtree(scratch)
        details: dict[str, Any] = {
            "model_type": route.model_type,
            "gguf": gguf,
            "gaps": list(map(asdict, gaps)),
        }
        details["serve"] = _serve(source, "MODEL", gguf)
        recorded = settings.model_dump(include={"gguf", "quant"}, exclude_defaults=True)
        stage = provenance.describe_stage("export", source, recorded, **details)
        provenance.write_record(folder, source, stage, None, unwritten=[])
    return Export(
        source.name,
        str(output.path),
        route.model_type,
        file,
        gaps,
        time.perf_counter() - started,
        serve=_serve(source, str(output.path), file),
    )


def _serve(source: Source, folder: str, gguf: str | None) -> dict[str, list[str]]:
    recorded = (
        stage.get("cache", {}).get("context") for stage in reversed(provenance.earlier_stages(source))
    )
    context = next(filter(None, recorded), min(DEFAULT_CONTEXT, source.architecture.positions))
    if gguf:
        return {"llama.cpp": [llama_server_command(gguf, context)]}
    return serve_commands(source.architecture, folder, context, exported=True)


def _check_gguf(llama_cpp: LlamaCpp, gguf: Path, source: Source) -> None:
    from surgery.checkpoint.loading import load_tokenizer
    from surgery.exporting.check import AWKWARD_TEXT

    tokenizer, texts = load_tokenizer(source), [AWKWARD_TEXT]
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": "Hello, is anyone there?"}]
        texts.append(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
    llama_cpp.check(gguf, tokenizer, texts)
