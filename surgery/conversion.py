"""The convert stage: from a source checkpoint to a finished folder with fewer K/V heads."""

import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch

from surgery import provenance
from surgery.architecture import Architecture, attention_kind
from surgery.calibration.report import Calibration
from surgery.checkpoint.packing import pack, stored_shapes, unpack
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import CONFIG, write_json
from surgery.checkpoint.writer import ShardWriter, rounded
from surgery.inspection import parallel_warning
from surgery.methods.pooling import POOLING
from surgery.planning import Plan
from surgery.progress import track

if TYPE_CHECKING:
    from surgery.calibration.driver import NewTensors
    from surgery.estimation import Estimate

RUINED = (
    "Sharing heads without fitting or training ruins a model. Expect nonsense from this one until "
    "`surgery uptrain` has trained it. For a usable model with no training, add --method fit."
)


@dataclass(frozen=True)
class CacheShape:
    attention: str
    kv_heads: int
    cache_bytes_per_token: int


@dataclass(frozen=True)
class Conversion:
    model: str
    output: str
    method: str
    groups: int
    dtype: str  # of the cache figures
    before: CacheShape
    after: CacheShape
    parameters_saved: int
    trust_remote_code: bool  # whether loading the output with transformers needs it
    seconds: float
    calibration: Calibration | None  # of a method that reads text
    estimate: "Estimate | None"  # of a dry run, which writes nothing
    warnings: list[str]


def convert_checkpoint(plan: Plan) -> Conversion:
    started = time.perf_counter()
    source, settings, converted = plan.source, plan.settings, plan.converted
    with plan.output.writing() as folder:
        history = provenance.earlier_stages(source)
        new_tensors, calibration = _fit(plan, folder) if settings.calibrates else (None, None)
        reader = TensorReader(source)
        plan.output.require_space(reader.total_bytes)
        _write_weights(reader, folder, new_tensors or _pooled_attention(reader, plan))
        write_side_files(source, converted, folder)
        details = {"calibration": asdict(calibration)} if calibration else {}
        stage = provenance.describe_stage("convert", source, settings.recorded(), **details)
        provenance.write_record(folder, [*history, stage], plan.recipe, unwritten=[CONFIG])
        # Last, so that nothing loads what a killed run leaves.
        write_json(folder / CONFIG, converted.config)
    return _describe(plan, time.perf_counter() - started, calibration=calibration)


def estimate_conversion(plan: Plan) -> Conversion:
    from surgery.estimation import estimate

    started = time.perf_counter()
    costs = estimate(plan)
    return _describe(plan, time.perf_counter() - started, estimate=costs)


def _describe(
    plan: Plan, seconds: float, calibration: Calibration | None = None, estimate: "Estimate | None" = None
) -> Conversion:
    source, settings, converted = plan.source, plan.settings, plan.converted
    warnings = [parallel_warning(source.architecture, converted.kv_heads)]
    if not settings.calibrates:
        warnings += [
            RUINED,
            settings.data and f"--method {settings.method} reads no text, so --data is unused.",
        ]
    return Conversion(
        model=source.name,
        output=str(plan.output.path),
        method=settings.method,
        groups=converted.kv_heads,
        dtype=converted.dtype,
        before=_cache_shape(source.architecture),
        after=_cache_shape(converted),
        parameters_saved=source.architecture.kv_parameters - converted.kv_parameters,
        trust_remote_code=converted.bundled,
        seconds=seconds,
        calibration=calibration,
        estimate=estimate,
        warnings=[warning for warning in warnings if warning],
    )


def _fit(plan: Plan, folder: Path) -> tuple["NewTensors", Calibration]:
    # Here, so that pooling never waits for transformers to be imported.
    from surgery.calibration.driver import calibrate
    from surgery.estimation import require_disk
    from surgery.methods.fit import fit_heads

    require_disk(plan)
    with TemporaryDirectory(dir=folder) as scratch:
        return calibrate(plan, partial(fit_heads, groups=plan.converted.kv_heads), Path(scratch))


def _pooled_attention(reader: TensorReader, plan: Plan) -> "NewTensors":
    architecture, pool = reader.architecture, POOLING[plan.settings.method]
    generator = torch.Generator().manual_seed(plan.settings.seed)

    def new_tensors(layer: int | None) -> dict[str, torch.Tensor]:
        if layer is None:
            return {}
        weights = unpack(reader.read_all(stored_shapes(architecture, layer)), architecture, layer)
        pooled = pack(pool(weights, plan.converted.kv_heads, generator), architecture.attention_prefix(layer))
        return {name: rounded(name, tensor, weights.k.dtype) for name, tensor in pooled.items()}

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
    kind = attention_kind(architecture.query_heads, architecture.kv_heads)
    return CacheShape(kind, architecture.kv_heads, architecture.cache_bytes(1, architecture.dtype))
