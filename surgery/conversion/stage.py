"""The convert stage: from a source checkpoint to a finished folder with a smaller cache."""

import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch

from surgery.architecture.model import Architecture, break_even
from surgery.checkpoint.qkv_layout import attention_parameters, pack, stored_shapes, unpack
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import CONFIG
from surgery.checkpoint.writer import ShardWriter, rounded
from surgery.common.json_yaml import write_json
from surgery.common.progress import say, track
from surgery.conversion.inspection import parallel_warning
from surgery.conversion.planning import Plan
from surgery.exporting.targets.registry import find_route
from surgery.methods.linear.widening import widen
from surgery.methods.pooling import POOLING
from surgery.provenance import record as provenance
from surgery.results.calibration import Calibration
from surgery.results.conversion import CacheShape, Conversion
from surgery.results.estimate import Estimate

if TYPE_CHECKING:
    from surgery.calibration.batches import CalibrationText
    from surgery.calibration.driver import NewTensors

RUINED = (
    "Sharing heads without fitting or training ruins a model. Expect nonsense from this one until "
    "`surgery uptrain` has trained it."
)
TRY_FIT = "For a usable model with no training, add --method fit."


def convert_checkpoint(plan: Plan, text: "CalibrationText | None" = None) -> Conversion:
    started = time.perf_counter()
    source, settings = plan.source, plan.settings
    if (settings.calibrates or len(plan.recipe["stages"]) > 1) and (
        route := find_route(plan.converted)
    ).obstacle:
        say(f"The result will not export to a stock architecture. {route.obstacle}")
    with plan.output.writing() as folder:
        provenance.earlier_stages(source)  # refuses a later format before any work
        new_tensors, calibration = _fit(plan, folder, text) if settings.calibrates else (None, None)
        if calibration and calibration.ranking:
            plan = plan.ranked([rank.layer for rank in calibration.ranking])
        reader, converted = TensorReader(source), plan.converted
        plan.output.require_space(reader.total_bytes)
        streamed = _widened_attention if settings.widens else _pooled_attention
        _write_weights(reader, folder, new_tensors or streamed(reader, plan))
        write_side_files(source, converted, folder)
        ends = {"before": asdict(_cache_shape(source.architecture)), "after": asdict(_cache_shape(converted))}
        details = {"cache": ends | {"dtype": converted.dtype}}
        details |= {"calibration": asdict(calibration)} if calibration else {}
        stage = provenance.describe_stage("convert", source, settings.recorded(), **details)
        provenance.write_record(folder, source, stage, plan.recipe, unwritten=[CONFIG])
        # Last, so that nothing loads what a killed run leaves.
        write_json(folder / CONFIG, converted.config)
    return _describe(plan, time.perf_counter() - started, calibration=calibration)


def estimate_conversion(plan: Plan) -> Conversion:
    from surgery.conversion.estimation import estimate

    started = time.perf_counter()
    costs = estimate(plan)
    return _describe(plan, time.perf_counter() - started, estimate=costs)


def _describe(
    plan: Plan, seconds: float, calibration: Calibration | None = None, estimate: Estimate | None = None
) -> Conversion:
    source, settings, converted = plan.source, plan.settings, plan.converted
    method, before, after = (
        settings.method or "widen",
        _cache_shape(source.architecture),
        _cache_shape(converted),
    )
    warnings: list[str | None] = [*source.warnings]
    if settings.groups:
        warnings += [
            parallel_warning(source.architecture, converted.kv_heads),
            None if method == "fit" else RUINED,
            None if method == "fit" or converted.family.encoder_decoder else TRY_FIT,
        ]
    if settings.data and not settings.calibrates:
        warnings.append(
            f"{'Widening' if settings.widens else f'--method {method}'} reads no text, so --data is unused."
        )
    repaid = break_even(
        after.cache_bytes_per_token, after.state_bytes, before.cache_bytes_per_token, before.state_bytes
    )
    if repaid and repaid >= converted.positions:
        warnings.append(
            f"The state outweighs the cache that it replaces at every length up to the model's "
            f"{converted.positions:,} positions. Lower --value-heads, --key-dim or --value-dim."
        )
    return Conversion(
        model=source.name,
        output=str(plan.output.path),
        method=method,
        groups=converted.kv_heads,
        dtype=converted.dtype,
        before=before,
        after=after,
        break_even_tokens=repaid,
        parameters_saved=attention_parameters(source.architecture) - attention_parameters(converted),
        trust_remote_code=converted.bundled,
        export=find_route(converted) if converted.bundled else None,
        seconds=seconds,
        calibration=calibration,
        estimate=estimate,
        warnings=[warning for warning in warnings if warning],
    )


def _fit(plan: Plan, folder: Path, text: "CalibrationText | None") -> tuple["NewTensors", Calibration]:
    # Here, so that pooling never waits for transformers to be imported.
    from surgery.calibration.driver import calibrate
    from surgery.conversion.estimation import require_disk
    from surgery.methods.calibrated import method_for

    require_disk(plan)
    with TemporaryDirectory(dir=folder) as scratch:
        method = method_for(plan.settings.method, plan.converted.kv_heads, plan.converted.latent)
        return calibrate(plan, method, Path(scratch), text)


def _pooled_attention(reader: TensorReader, plan: Plan) -> "NewTensors":
    architecture, pool = reader.architecture, POOLING[str(plan.settings.method)]
    generator = torch.Generator().manual_seed(plan.settings.seed)

    def new_tensors(layer: int | None) -> dict[str, torch.Tensor]:
        if layer is None:
            return {}
        weights = unpack(reader.read_all(stored_shapes(architecture, layer)), architecture, layer)
        pooled = pack(pool(weights, plan.converted.kv_heads, generator), plan.converted, layer)
        return {name: rounded(name, tensor, weights.k.dtype) for name, tensor in pooled.items()}

    return new_tensors


def _widened_attention(reader: TensorReader, plan: Plan) -> "NewTensors":
    architecture, generator = reader.architecture, torch.Generator().manual_seed(plan.settings.seed)

    def new_tensors(layer: int | None) -> dict[str, torch.Tensor]:
        if layer is None:
            return {}
        tensors, prefix = (
            reader.read_all(stored_shapes(architecture, layer)),
            architecture.attention_prefix(layer),
        )
        if layer not in architecture.linear:
            return tensors
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        wider = widen(tensors, architecture.linear[layer], plan.converted.linear[layer], generator)
        return {prefix + name: tensor for name, tensor in wider.items()}

    return new_tensors


def _write_weights(reader: TensorReader, folder: Path, new_tensors: "NewTensors") -> None:
    """Copy the source's tensors, but for each layer's attention and whatever else `new_tensors` replaces."""
    architecture = reader.architecture
    with ShardWriter(folder) as writer:
        new = new_tensors(None)
        for name in reader.names(None):
            writer.add(name, new[name] if name in new else reader.read(name))
        for layer in track(range(architecture.layers), "Writing layers"):
            new = new_tensors(layer)
            replaced = {*new, *stored_shapes(architecture, layer)}
            while new:
                writer.add(*new.popitem())
            for name in reader.names(layer):
                if name not in replaced:
                    writer.add(name, reader.read(name))


def _cache_shape(architecture: Architecture) -> CacheShape:
    growth, state = (
        architecture.cache_bytes(1, architecture.dtype),
        architecture.state_bytes(architecture.dtype),
    )
    return CacheShape(
        architecture.kind,
        architecture.kv_heads,
        growth,
        state,
        dict(architecture.linear),
        architecture.latent,
    )
