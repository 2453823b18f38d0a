"""The convert stage: from a source checkpoint to a finished folder with a smaller cache."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
import yaml
from pydantic import TypeAdapter

from surgery.architecture.model import Architecture
from surgery.checkpoint.files import CONFIG
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.writer import ShardWriter
from surgery.common.json_yaml import write_json
from surgery.common.progress import say, track
from surgery.conversion.planning import ConvertJob
from surgery.conversion.warnings import conversion_warnings, slower_decoding
from surgery.engines.base import Engine, Serving
from surgery.engines.registry import serve_commands
from surgery.engines.stock_forms import find_route
from surgery.methods.layer import Layer
from surgery.plans.request import Request
from surgery.plans.wording import describe_layers, list_layers
from surgery.provenance import places
from surgery.provenance import record as provenance
from surgery.provenance.unfinished import going_on
from surgery.reporting.card import write_provenance
from surgery.results.calibration import Calibration
from surgery.results.conversion import CacheShape, Conversion
from surgery.results.planning import Planning
from surgery.settings.convert import PLAN_KEYS
from surgery.settings.layer_specs import plan_groups
from surgery.settings.recipe import FORMAT_VERSION as RECIPE_FORMAT
from surgery.transforms.registry import convert_attention

if TYPE_CHECKING:
    from surgery.calibration.driver import NewTensors


PLAN_RECIPE = "plan.yaml"


def convert_checkpoint(job: ConvertJob) -> Conversion:
    started, source, settings = time.perf_counter(), job.source, job.settings
    if (
        not (settings.has_budget or settings.engine)
        and (settings.calibrates or len(job.recipe["stages"]) > 1)
        and (route := find_route(job.converted)).obstacle
    ):
        say(f"The result will not export to a stock architecture. {route.obstacle}")
    if warning := slower_decoding(job):
        say(f"Warning: {warning}")
    with job.output.writing() as folder:
        provenance.earlier_stages(source)  # refuses a later format before any work
        # Tuned tensors may be kept there until they are written.
        with TemporaryDirectory(dir=folder) as scratch:
            new_tensors = calibration = planning = None
            if settings.calibrates:  # pooling never waits for transformers to be imported
                from surgery.conversion.estimation import require_disk, within_time
                from surgery.conversion.fitting import fit

                require_disk(job := within_time(job))
                attempt = partial(fit, job, Path(scratch), started + (settings.max_time or math.inf))
                request, new_tensors, calibration, planning = going_on(
                    attempt, job.may_discard, job.output.discard_work
                )
                job = replace(job, request=request)
            reader = TensorReader(source)
            job.output.require_space(reader.total_bytes)
            with nullcontext() if new_tensors else _one_thread():
                _write_weights(reader, folder, new_tensors or _streamed(reader, job))
        write_side_files(source, job.converted, folder)
        result = replace(_describe(job, calibration), plan=planning)
        _write_provenance(job, result, folder)
        # Last, so that nothing loads what a killed run leaves.
        write_json(folder / CONFIG, job.converted.config)
    return replace(result, seconds=time.perf_counter() - started)


def finished_conversion(job: ConvertJob) -> Conversion:
    """Of a budget's output that an earlier run of this command wrote."""
    stage = provenance.read_record(job.output.path)["stages"][-1]
    planning = TypeAdapter(Planning).validate_python(stage["plan"])
    job = replace(job, request=job.request.with_entries(planning.entries))
    calibration = TypeAdapter(Calibration).validate_python(stage["calibration"])
    return replace(_describe(job, calibration), plan=planning)


def estimate_conversion(job: ConvertJob) -> Conversion:
    from surgery.conversion.estimation import estimate, within_time

    started, job = time.perf_counter(), within_time(job)
    result = _describe(job, None)
    if job.settings.has_budget:  # only the size and the form are known until the search has run
        result = replace(result, after=replace(result.after, layers=[], description=[], windows=[]))
    return replace(result, estimate=estimate(job), seconds=time.perf_counter() - started)


def _describe(job: ConvertJob, calibration: Calibration | None) -> Conversion:
    model, converted = job.source.architecture, job.converted
    return Conversion(
        model=job.source.name,
        output=str(job.output.path),
        method=job.settings.method or "widen",
        dtype=converted.dtype,
        before=_cache_shape(model, job.request),
        after=_cache_shape(converted, job.request),
        break_even_tokens=converted.cache_size(converted.dtype).break_even(model.cache_size(converted.dtype)),
        parameters_saved=model.attention_parameters - converted.attention_parameters,
        trust_remote_code=converted.bundled,
        export=find_route(converted) if converted.bundled else None,
        calibration=calibration,
        context=job.request.context,
        serve=serve_commands(converted, str(job.output.path), _serving(job)),
        chosen_layers=job.request.chosen_layers or None,
        warnings=list(filter(None, conversion_warnings(job, calibration))),
    )


def _serving(job: ConvertJob) -> Serving:
    cache_dtype = job.settings.cache.name if job.settings.cache else provenance.cache_dtype(job.source)
    return Serving(job.request.context, cache_dtype, gpus=job.settings.tensor_parallel or 1)


def _cache_shape(model: Architecture, request: Request) -> CacheShape:
    engine, gpus = request.engine, request.settings.tensor_parallel or 1
    in_engine = engine.cache_bytes(model.shapes, request.context, gpus=gpus)
    return CacheShape(
        attention=model.largest_shape.label,
        kv_heads=model.largest_shape.cached_heads,
        cache_bytes_per_token=model.cache_bytes(1, model.dtype),
        state_bytes=model.state_bytes(model.dtype),
        layers=list_layers(model),
        kv_heads_by_layer=[shape.cached_heads for shape in model.shapes],
        description=describe_layers(model),
        cache_bytes=model.cache_size(model.dtype).at(request.context),
        windows=model.sliding_windows,
        engine_cache_bytes=None if type(engine) is Engine else in_engine,
    )


def _write_provenance(job: ConvertJob, result: Conversion, folder: Path) -> None:
    cache = {"before": asdict(result.before), "after": asdict(result.after), "dtype": result.dtype}
    stage: dict[str, Any] = {
        "settings": job.settings.recorded(),
        "cache": cache | {"context": result.context},
    }
    if job.settings.has_budget:
        stage["engine"] = job.request.engine.name
    stage["serve"] = serve_commands(job.converted, "MODEL", _serving(job))
    if result.calibration:
        stage["calibration"] = asdict(replace(result.calibration, warnings=[]))
    if result.plan and result.calibration:
        stage["plan"] = asdict(result.plan)
        recipe = yaml.safe_dump(
            _plan_recipe(job, result.plan, result.calibration), sort_keys=False, allow_unicode=True
        )
        (folder / PLAN_RECIPE).write_text(recipe, encoding="utf-8")
    write_provenance(folder, job, "convert", stage)


def _plan_recipe(job: ConvertJob, planning: Planning, calibration: Calibration) -> dict[str, Any]:
    """It makes the same model with no planning."""
    unneeded, context = {*PLAN_KEYS, "method", "device", "dtype", "max_time"}, job.request.context
    converting = job.settings.model_dump(exclude_defaults=True, exclude=unneeded)
    converting |= {"context": context, "dtype": calibration.dtype}
    if job.settings.cache:
        converting["cache_dtype"] = job.settings.cache.name
    if job.settings.data:
        converting["data"] = places.relative(job.settings.data)
    scoring = {"quick": True}
    return {
        "format_version": RECIPE_FORMAT,
        "description": f"A plan with {planning.cache_share:.1%} of the cache at {context:,} tokens.",
        **{key: value for key, value in places.describe(job.source).items() if value},
        "stages": [
            {"convert": {"layers": plan_groups(planning.entries), **converting}},
            {"eval": scoring},
        ],
    }


@contextmanager
def _one_thread() -> Iterator[None]:
    """Pooling is little work, and between layers torch's threads would spin on the cores that write."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _streamed(reader: TensorReader, job: ConvertJob) -> "NewTensors":
    """For a conversion that reads no text: each layer is converted as it is written."""
    model, generator = reader.architecture, torch.Generator().manual_seed(job.settings.seed)

    def new_tensors(index: int | None) -> dict[str, torch.Tensor]:
        if index is None:
            return {}
        layer = Layer(model, index, reader.read_all(model.attention_tensors(index)), generator)
        return layer.to_store(
            convert_attention(layer, job.converted.shapes[index], job.settings.method), job.converted
        )

    return new_tensors


def _write_weights(reader: TensorReader, folder: Path, new_tensors: "NewTensors") -> None:
    """Copy the source's tensors, but for each layer's attention and whatever else `new_tensors` replaces."""
    architecture = reader.architecture
    with ShardWriter(folder, reader.stored_name) as writer:
        new = new_tensors(None)
        for name in reader.names(None):
            writer.add(name, new[name] if name in new else reader.read(name))
        for layer in track(range(architecture.layers), "Writing layers"):
            new = new_tensors(layer)
            replaced = {*new, *architecture.attention_tensors(layer)}
            while new:
                writer.add(*new.popitem())
            for name in reader.names(layer):
                if name not in replaced:
                    writer.add(name, reader.read(name))
