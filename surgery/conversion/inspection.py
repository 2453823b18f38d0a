"""What each choice of K/V heads would save, from the config alone. No torch."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from surgery.architecture.cache_types import usual_caches
from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.conversion.planning import checked_request
from surgery.engines.base import loads_in_parallel
from surgery.engines.registry import ENGINES
from surgery.engines.vllm import Vllm
from surgery.errors import SurgeryError
from surgery.plans.heads import grouped_shapes, valid_groups
from surgery.plans.latent import default_rope_dim
from surgery.plans.wording import describe_layers, list_layers
from surgery.results.inspection import GroupOption, Inspection, OnPaper
from surgery.settings.base import flag_name
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import InspectSettings

LITTLE_TO_GAIN = 1 / 16


BUDGETS = 1 / 2, 1 / 4, 1 / 8


def _sequences_that_fit(
    model: Architecture, settings: InspectSettings, weight_bits: int | None, share: float
) -> int | None:
    """At most, since activations take room too. Only the blocks' weights are ever quantised."""
    if not (settings.gpu_memory and loads_in_parallel(model, gpus := settings.tensor_parallel)):
        return None
    from surgery.checkpoint.configs import count_parameters

    (in_blocks, others), width = count_parameters(model), DTYPE_BYTES[settings.dtype or model.dtype]
    room = (
        gpus * settings.gpu_memory - in_blocks * (weight_bits / 8 if weight_bits else width) - others * width
    )
    engine = ENGINES[settings.engine or Vllm.name]
    return engine.sequences_within(room, model.shapes, model.context(settings.context), share, gpus)


def _on_paper(model: Architecture, settings: InspectSettings, weight_bits: int | None) -> Iterator[OnPaper]:
    engine, context, gpus = (
        ENGINES[settings.engine],
        model.context(settings.context),
        settings.tensor_parallel,
    )
    asked, whole = (
        settings.model_dump(include={"engine", "context", "tensor_parallel"}),
        engine.cache_bytes(model.shapes, context, 1, gpus),
    )
    for budget in (None, *BUDGETS):
        with suppress(SurgeryError):
            converted = (
                checked_request(model, ConvertSettings.build(asked | {"max_cache": budget})).converted
                if budget
                else model
            )
            for cache in (None, *usual_caches(settings.engine)):
                share = cache.share(model.head_dim) if cache else 1
                held, fit = (
                    engine.cache_bytes(converted.shapes, context, share, gpus),
                    _sequences_that_fit(converted, settings, weight_bits, share),
                )
                if not (cache and engine.cache_obstacle(converted, cache)):
                    yield OnPaper(budget, cache.name if cache else None, held, held / whole, fit)


def inspect_architecture(
    architecture: Architecture, settings: InspectSettings, weight_bits: int | None = None
) -> Inspection:
    dtype = settings.dtype or architecture.dtype
    context = architecture.context(settings.context)
    gpus = settings.tensor_parallel

    def option(model: Architecture) -> GroupOption:
        cache = model.cache_bytes(context, dtype) * settings.batch_size
        cache *= 2 if model.family.encoder_decoder else 1  # a source and a target of that length
        loads = loads_in_parallel(model, gpus)
        fitting = _sequences_that_fit(model, settings, weight_bits, DTYPE_BYTES[dtype] / 2)
        return GroupOption(
            groups=model.largest_shape.cached_heads,
            attention=model.largest_shape.label,
            cache_bytes_per_token=model.cache_bytes(1, dtype),
            cache_bytes=cache,
            parameters_saved=architecture.attention_parameters - model.attention_parameters,
            loads=loads,
            # A head cannot be split, so past one head a GPU the cache is replicated.
            cache_bytes_per_gpu=cache // min(gpus, model.largest_shape.cached_heads) if loads else None,
            sequences_that_fit=fitting,
        )

    current = option(architecture)
    return Inspection(
        model=architecture.name,
        family=architecture.family.model_type,
        attention=current.attention,
        layers=architecture.depth,
        query_heads=architecture.query_heads,
        kv_heads=current.groups,
        head_dim=architecture.head_dim,
        sliding_window=next(filter(None, architecture.sliding_windows), None),
        stock_output=architecture.family.native_groups and not architecture.bundled,
        dtype=dtype,
        context=context,
        batch_size=settings.batch_size,
        tensor_parallel=gpus,
        valid_groups=valid_groups(architecture),
        current=current,
        options=[
            option(architecture.with_shapes(grouped_shapes(architecture, groups)))
            for groups in reversed(valid_groups(architecture))
            if ENGINES[settings.engine]
            .route(architecture.with_shapes(grouped_shapes(architecture, groups)))
            .model_type
        ],
        shapes=list_layers(architecture),
        state_bytes=architecture.state_bytes(dtype),
        kv_heads_by_layer=[shape.cached_heads for shape in architecture.shapes],
        description=describe_layers(architecture),
        advice=list(_advice(architecture, context, settings.engine)),
        on_paper=list(_on_paper(architecture, settings, weight_bits) if settings.engine else ()),
        rivals=rounded_sizes(current.cache_bytes, dtype),
    )


def rounded_sizes(cache_bytes: int, dtype: str) -> dict[str, int]:
    in_16_bits = cache_bytes * 2 / DTYPE_BYTES[dtype]
    return {f"{each.bits}-bit cache": round(in_16_bits * each.share(1)) for each in usual_caches(None)}


def little_to_gain(numbers: float, layers: int, hidden: int) -> Iterator[str]:
    """`numbers` are cached for each token, on average over the context."""
    if (share := numbers / (2 * layers * hidden)) <= LITTLE_TO_GAIN:
        yield f"It has little to gain: its cache is already {share:.1%} of multi-head attention's."


def _advice(model: Architecture, context: int, engine: str | None) -> Iterator[str]:
    """Only conversions that would be accepted are named."""

    def is_accepted(asked: dict[str, Any]) -> bool:
        with suppress(SurgeryError):
            return bool(
                checked_request(model, ConvertSettings.build(asked | {"context": context, "engine": engine}))
            )
        return False

    groups, half = [1, *valid_groups(model)][-1], model.stock_shape.cached_numbers // 2
    rope = default_rope_dim(model, half * 3 // 4)
    examples: list[dict[str, Any]] = [
        {"max_cache": "50%"},
        {"window_layers": "50%"},
        {"latent_dim": max(1, min(half, model.hidden) - rope)},
        {"groups": groups, "method": "mean" if model.family.encoder_decoder else "fit"},
        {"linear_layers": "50%"},
    ]
    flags = [
        " ".join(f"{flag_name(k)} {v}" for k, v in each.items()) for each in examples if is_accepted(each)
    ]
    yield from little_to_gain(
        model.cache_bytes(context, "bfloat16") / 2 / context, model.layers, model.hidden
    )
    if flags:
        yield f"`surgery convert` takes it with, for example: {'; '.join(flags)}."
    else:
        yield "No conversion shrinks it further."
