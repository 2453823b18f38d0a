"""The convert stage: from a source checkpoint to a finished folder with a smaller cache."""

import math
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from surgery.architecture.allocation import allocated_bytes
from surgery.architecture.model import Architecture
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import CONFIG
from surgery.checkpoint.writer import ShardWriter
from surgery.common.json_yaml import write_json
from surgery.common.progress import say, track
from surgery.conversion.inspection import parallel_warning
from surgery.conversion.planning import Plan
from surgery.exporting.engines import serve_commands, untested_warning
from surgery.exporting.targets.registry import find_route
from surgery.methods.layer import Layer
from surgery.provenance import record as provenance
from surgery.results.calibration import Calibration, SearchPoint
from surgery.results.conversion import CacheShape, Conversion
from surgery.results.estimate import Estimate
from surgery.results.planning import Planning
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import DEFAULT_MAX_KL, DEFAULT_MIN_RECALL
from surgery.text.spec import context_of, search_length
from surgery.transforms.latent import latent_shape
from surgery.transforms.linear import linear_shapes
from surgery.transforms.registry import describe_layers

if TYPE_CHECKING:
    from surgery.calibration.driver import NewTensors
    from surgery.text.batches import CalibrationText

RUINED = (
    "Sharing heads without fitting or training ruins a model. Expect nonsense from this one until "
    "`surgery uptrain` has trained it."
)
TRY_FIT = "For a usable model with no training, add --method fit."


def convert_checkpoint(plan: Plan, text: "CalibrationText | None" = None) -> Conversion:
    started = time.perf_counter()
    if plan.settings.max_time and plan.settings.calibrates and text is None:
        from surgery.conversion.estimation import within_time

        plan = within_time(plan)
    source, settings = plan.source, plan.settings
    if (
        not (settings.has_budget or settings.engine)
        and (settings.calibrates or len(plan.recipe["stages"]) > 1)
        and (route := find_route(plan.converted)).obstacle
    ):
        say(f"The result will not export to a stock architecture. {route.obstacle}")
    with plan.output.writing() as folder, ExitStack() as cleanup:
        provenance.earlier_stages(source)  # refuses a later format before any work
        planning, scratch = None, Path(cleanup.enter_context(TemporaryDirectory(dir=folder)))
        if settings.has_budget:
            plan, text, planning = _planned(plan, folder, scratch, text)
        deadline = started + (settings.max_time or math.inf)
        new_tensors, calibration = (
            _fit(plan, scratch, text, deadline) if settings.calibrates else (None, None)
        )
        if calibration and calibration.ranking:
            plan = replace(plan, shapes=plan.shapes.ranked([rank.layer for rank in calibration.ranking]))
        reader, converted = TensorReader(source), plan.converted
        plan.output.require_space(reader.total_bytes)
        _write_weights(reader, folder, new_tensors or _streamed(reader, plan))
        cleanup.close()  # only now, since tuned tensors may have been kept there
        write_side_files(source, converted, folder)
        ends = {
            "before": asdict(_cache_shape(source.architecture, settings)),
            "after": asdict(_cache_shape(converted, settings)),
        }
        details: dict[str, Any] = {
            "cache": ends | {"dtype": converted.dtype, "context": context_of(converted, settings)}
        }
        details |= {"calibration": asdict(replace(calibration, warnings=[]))} if calibration else {}
        details |= {"plan": asdict(planning)} if planning else {}
        details["serve"] = serve_commands(converted, "MODEL", context_of(converted, settings))
        details |= {"inputs": plan.inputs()} if plan.inputs else {}
        stage = provenance.describe_stage("convert", source, settings.recorded(), **details)
        provenance.write_record(folder, source, stage, plan.recipe, unwritten=[CONFIG])
        # Last, so that nothing loads what a killed run leaves.
        write_json(folder / CONFIG, converted.config)
    return _describe(plan, time.perf_counter() - started, calibration=calibration, planning=planning)


def estimate_conversion(plan: Plan) -> Conversion:
    from surgery.conversion.estimation import estimate, within_time

    started, plan = time.perf_counter(), within_time(plan)
    costs = estimate(plan)
    return _describe(plan, time.perf_counter() - started, estimate=costs)


def _describe(
    plan: Plan,
    seconds: float,
    calibration: Calibration | None = None,
    estimate: Estimate | None = None,
    planning: Planning | None = None,
) -> Conversion:
    source, settings, converted = plan.source, plan.settings, plan.converted
    method = settings.method or "widen"
    before, after = (_cache_shape(model, settings) for model in (source.architecture, converted))
    warnings: list[str | None] = [*source.warnings, *(calibration.warnings if calibration else [])]
    if settings.engine:
        warnings.append(untested_warning(converted, settings.engine))
    if calibration:
        warnings.append(_too_much(calibration, exact_search=not settings.changes_weights))
    if planning or (calibration and calibration.curve):
        warnings.append(_short_search(source.architecture, settings))
    if settings.groups:
        warnings += [
            parallel_warning(source.architecture, after.kv_heads),
            None if method == "fit" else RUINED,
            None if method == "fit" or converted.family.encoder_decoder else TRY_FIT,
        ]
    if settings.data and not settings.calibrates:
        warnings.append(
            f"{'Widening' if settings.widens else f'--method {method}'} reads no text, so --data is unused."
        )
    was, now = (model.cache_size(converted.dtype) for model in (source.architecture, converted))
    if now.state_bytes > was.state_bytes and now.at(converted.positions) >= was.at(converted.positions):
        warnings.append(
            f"The state outweighs the cache that it replaces at every length up to the model's "
            f"{converted.positions:,} positions. Lower --value-heads, --key-dim or --value-dim."
        )
    return Conversion(
        model=source.name,
        output=str(plan.output.path),
        method=method,
        groups=after.kv_heads,
        dtype=converted.dtype,
        before=before,
        after=after,
        break_even_tokens=now.break_even(was),
        parameters_saved=source.architecture.attention_parameters - converted.attention_parameters,
        trust_remote_code=converted.bundled,
        export=find_route(converted) if converted.bundled else None,
        seconds=seconds,
        calibration=calibration,
        estimate=estimate,
        plan=planning,
        context=context_of(converted, settings),
        serve=serve_commands(converted, str(plan.output.path), context_of(converted, settings)),
        chosen_layers=plan.shapes.chosen_layers,
        warnings=[warning for warning in warnings if warning],
    )


def _too_much(found: Calibration, exact_search: bool) -> str | None:
    """A warning, if the held-out figures or the search's own miss the verdict's default limits.

    Unless the search ran the layers as they are written, its figures count only for lack of others.
    """

    def bearable(point: SearchPoint) -> bool:
        return point.kl <= DEFAULT_MAX_KL and point.recalled >= DEFAULT_MIN_RECALL * found.curve[0].recalled

    faults = [
        f"KL {kl:.2f} on {name}"
        for name, kl in found.kl_by_kind.items()
        if kl > DEFAULT_MAX_KL and name != "recall"
    ]
    if found.recalled < DEFAULT_MIN_RECALL * found.source_recalled - 1:
        faults.append(f"{found.recalled} facts recalled where the source recalls {found.source_recalled}")
    if not faults and found.curve and (exact_search or not found.kl_by_kind):
        first, last = found.curve[0], found.curve[-1]
        if not bearable(last):
            faults.append(
                f"in the search, KL {last.kl:.2f} and {last.recalled:.0%} of the facts "
                f"where the source recalls {first.recalled:.0%}"
            )
    if not faults:
        return None
    most = max((len(point.layers) for point in found.curve[:-1] if bearable(point)), default=0)
    advice = f"The search stayed within the limits at {most} layers." if most else "Keep more of the cache."
    return f"This may be more than the model can bear: {', '.join(faults)}. {advice}"


def _short_search(model: Architecture, settings: ConvertSettings) -> str | None:
    searched, context = search_length(model, settings), context_of(model, settings)
    if searched >= context:
        return None
    return (
        f"The layers were chosen on {searched:,} tokens, and may lose more at {context:,}. "
        f"Check recall with `surgery eval --context {context}`."
    )


def _planned(
    plan: Plan, folder: Path, scratch: Path, text: "CalibrationText | None"
) -> tuple[Plan, "CalibrationText", Planning]:
    from surgery.conversion.budget import with_planned_shapes, write_recipe
    from surgery.conversion.estimation import require_disk

    require_disk(plan)
    plan, text, planning = with_planned_shapes(plan, scratch, text)
    write_recipe(plan, planning, folder)
    return plan, text, planning


def _fit(
    plan: Plan, scratch: Path, text: "CalibrationText | None", deadline: float
) -> tuple["NewTensors", Calibration]:
    # Here, so that pooling never waits for transformers to be imported.
    from surgery.calibration.driver import calibrate
    from surgery.conversion.estimation import require_disk

    require_disk(plan)
    return calibrate(plan.source, plan.shapes, plan.output.unfinished, plan.resume, scratch, text, deadline)


def _streamed(reader: TensorReader, plan: Plan) -> "NewTensors":
    """For a conversion that reads no text: each layer is converted as it is written."""
    model, generator = reader.architecture, torch.Generator().manual_seed(plan.settings.seed)

    def new_tensors(index: int | None) -> dict[str, torch.Tensor]:
        if index is None:
            return {}
        layer = Layer(model, index, reader.read_all(model.attention_tensors(index)), generator)
        return layer.to_store(plan.shapes.replace(layer), plan.converted)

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


def _cache_shape(model: Architecture, settings: ConvertSettings) -> CacheShape:
    return CacheShape(
        attention=model.largest_shape.label,
        kv_heads=model.largest_shape.cached_heads,
        cache_bytes_per_token=model.cache_bytes(1, model.dtype),
        state_bytes=model.state_bytes(model.dtype),
        linear_layers=linear_shapes(model),
        latent=latent_shape(model),
        kv_heads_by_layer=[shape.cached_heads for shape in model.shapes],
        description=describe_layers(model),
        cache_bytes=model.cache_size(model.dtype).at(context_of(model, settings)),
        windows=model.sliding_windows,
        engine_cache_bytes=allocated_bytes(model.shapes, settings.engine, context_of(model, settings))
        if settings.engine
        else None,
    )
