"""What a conversion warns of. No torch."""

from collections.abc import Iterator

from surgery.architecture.model import Architecture
from surgery.conversion.planning import ConvertJob
from surgery.engines.base import loads_in_parallel
from surgery.engines.llama_cpp import PREFIX_LOSS, LlamaCpp
from surgery.engines.registry import ENGINES
from surgery.modeling.window_shape import WindowShape
from surgery.plans.heads import grouped_shapes, valid_groups
from surgery.results.calibration import Calibration
from surgery.settings.measuring import DEFAULT_MAX_KL, DEFAULT_MIN_RECALL
from surgery.text.spec import SearchSpec

NOTICEABLY_MORE = 1.25
RUINED = (
    "Sharing heads without fitting or training ruins a model. Expect nonsense from this one until "
    "`surgery uptrain` has trained it."
)


TRY_FIT = "For a usable model with no training, add --method fit."


def conversion_warnings(job: ConvertJob, calibration: Calibration | None) -> Iterator[str | None]:
    model, converted, settings = job.source.architecture, job.converted, job.settings
    yield slower_decoding(job)
    yield from job.source.warnings
    yield ENGINES[settings.engine].untested_warning(converted)
    if settings.engine == LlamaCpp.name and converted.layers_of(WindowShape):
        yield PREFIX_LOSS
    if calibration:
        yield from calibration.warnings
        yield _too_much(calibration, exact_search=not settings.changes_weights)
        searched, context = max(SearchSpec.of(model, settings).lengths), job.request.context
        if (settings.has_budget or calibration.curve) and searched < context:
            yield (
                f"The search read {searched:,} tokens at a time, and the model may lose more at {context:,}. "
                f"Check recall with `surgery eval --context {context}`."
            )
    if settings.groups:
        yield parallel_warning(model, converted.largest_shape.cached_heads)
        if settings.method != "fit":
            yield from [RUINED] if model.family.encoder_decoder else [RUINED, TRY_FIT]
    if settings.data and not settings.calibrates:
        method = "Widening" if settings.widens else f"--method {settings.method}"
        yield f"{method} reads no text, so --data is unused."
    was, now = (each.cache_size(converted.dtype) for each in (model, converted))
    if now.state_bytes > was.state_bytes and now.at(converted.positions) >= was.at(converted.positions):
        yield (
            f"The state outweighs the cache that it replaces at every length up to the model's "
            f"{converted.positions:,} positions. Lower --value-heads, --key-dim or --value-dim."
        )


def slower_decoding(job: ConvertJob) -> str | None:
    context = job.request.context
    was, now = (each.decoding_products(context) for each in (job.source.architecture, job.converted))
    if now <= NOTICEABLY_MORE * was:
        return None
    return (
        f"At {context:,} tokens, its attention takes {now / was:.1f} times the source's multiplications to "
        "decode. So it will be slower than the source on a CPU, and on a GPU without an engine's kernels."
    )


def parallel_warning(source: Architecture, groups: int) -> str | None:
    """One line, if `groups` rules out a common degree of tensor parallelism that the source allows."""
    allowed = [gpus for gpus in (2, 4, 8) if loads_in_parallel(source, gpus)]

    def ruled_out(count: int) -> list[int]:
        return [
            gpus
            for gpus in allowed
            if not loads_in_parallel(source.with_shapes(grouped_shapes(source, count)), gpus)
        ]

    if not (lost := ruled_out(groups)):
        return None
    nearest = min((g for g in valid_groups(source) if not ruled_out(g)), key=lambda g: (abs(g - groups), -g))
    ways = " or ".join(f"{gpus}-way" for gpus in lost)
    return f"{groups} K/V heads do not suit {ways} tensor parallelism; --groups {nearest} does."


def _too_much(found: Calibration, exact_search: bool) -> str | None:
    """A warning, if the held-out figures or the search's last step miss the verdict's default limits.

    Unless the search ran the layers as they are written, its figure counts only for lack of others.
    """
    faults = [
        f"KL {kl:.2f} on {name}"
        for name, kl in found.kl_by_kind.items()
        if kl > DEFAULT_MAX_KL and name != "recall"
    ]
    if found.recalled < DEFAULT_MIN_RECALL * found.source_recalled - 1:
        faults.append(f"{found.recalled} facts recalled where the source recalls {found.source_recalled}")
    if found.curve and (exact_search or not found.kl_by_kind) and found.curve[-1].kl > DEFAULT_MAX_KL:
        faults.append(f"KL {found.curve[-1].kl:.2f} in the search")
    if not faults:
        return None
    return f"This may be more than the model can bear: {', '.join(faults)}. Keep more of the cache."
