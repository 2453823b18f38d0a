"""vLLM loads stock forms, and runs some bundled code in its Transformers backend. No torch."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from surgery.architecture.cache_types import CACHE_TYPES, CacheType
from surgery.architecture.model import Architecture
from surgery.engines import stock_forms as forms
from surgery.engines.base import BUNDLED_CODE, SCALED_LATENT, Engine, Serving, stock_sink
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.modeling.vllm_cache import Entry, Units, allocate, best_units, is_divided, padded
from surgery.modeling.window_shape import FITTED, WindowShape
from surgery.results.export import Route

# The one shape that all of its dense CUDA kernels for MLA take.
LATENT_DIM, ROPE_DIM, LATENT_HEAD_DIM = 512, 64, 128
# Those whose windows by head `make test-engines` also runs on two ranks.
WINDOW_FAMILIES = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "olmo2", "phi3"
MOST_SUNK_HEADS = 64  # query heads on a GPU, in FlashAttention 3
# vLLM admits a request only if its windows could also hold twice this many. An H100's default is 8,192.
BATCHED_TOKENS = 2048
# Granite's global layers have sinks too, and below an H100 only Triton's slower kernel takes those.
ALL_ON_TRITON = "on an A100 or L4, the model before the export keeps its global layers on FlashAttention"


class Vllm(Engine):
    name, version = "vllm", "vLLM 0.36"
    tested_forms = "llama", *forms.EXPORTED, BUNDLED_CODE
    export_suffix = "-stock"
    mixes_layers, pads_heads, latent = False, True, (LATENT_DIM, ROPE_DIM)

    def route(self, model: Architecture, layers_known: bool = True) -> Route:
        route = forms.find_route(
            model, lambda form: _latent_obstacles(model) if form == forms.DEEPSEEK else ()
        )
        return Route(BUNDLED_CODE, None) if route.obstacle and _runs_our_code(model) else route

    def cache_bytes(self, shapes: Sequence[LayerShape], context: int, share: float = 1, gpus: int = 1) -> int:
        if is_divided(shapes) and (units := _units(shapes, context, gpus)):
            return round(2 * share * gpus * units.allocation.numbers)
        entries = Counter(
            Entry(numbers * max(1, gpus // (shape.cached_heads or 1)), window, shape.state_bytes(2))
            for shape in shapes
            for numbers, window in shape.cached_parts
        )
        found = allocate(entries, context)
        return round(2 * share * found.numbers) + found.state_bytes

    def is_quick(self, shapes: Sequence[LayerShape], context: int, gpus: int) -> bool:
        return not (units := _units(shapes, context, gpus)) or units.is_quick

    def default_sink(self, model: Architecture, has_budget: bool) -> str:
        return FITTED if has_budget else stock_sink(model)

    def worth_converting(self, count: int, layers: int) -> int:
        return min(range(1, count + 1), key=lambda each: (padded([layers - each, each])[0][0], each))

    def cache_obstacle(self, model: Architecture, cache: CacheType) -> str | None:
        return (
            "Its MLA kernels take only fp8." if model.layers_of(LatentShape) and cache.scale_bytes else None
        )

    def sequences_within(
        self, room: float, shapes: Sequence[LayerShape], context: int, share: float, gpus: int
    ) -> int:
        """Windows also hold the tokens that are being prefilled, once for all sequences."""
        parts = (part for shape in shapes for part in shape.cached_parts)
        in_flight = sum(
            2 * share * size * max(0, min(2 * BATCHED_TOKENS, context - window))
            for size, window in parts
            if window
        )
        return super().sequences_within(room - in_flight, shapes, context, share, gpus)

    def export_folder(self, model: Architecture, folder: str) -> str | None:
        return folder + self.export_suffix if model.bundled and self.require(model) != BUNDLED_CODE else None

    def commands(
        self, model: Architecture, folder: str, serving: Serving, exported: bool = False
    ) -> list[str]:
        if (cache := CACHE_TYPES.get(serving.cache_dtype or "")) and cache.engine != self.name:
            return []  # it was measured with a cache that vLLM lacks
        form, stock = self.require(model), None if exported else self.export_folder(model, folder)
        if stock and form == forms.GRANITE and _runs_our_code(model):  # for the reason in ALL_ON_TRITON
            form, stock = BUNDLED_CODE, None
        serve = ["vllm", "serve", stock or folder, "--max-model-len", str(serving.context)]
        if form == BUNDLED_CODE:
            serve += ["--trust-remote-code", "--model-impl", "transformers"]
        flags, hint = _kernel_flags(model, serving)
        hint = "; ".join(filter(None, [hint, ALL_ON_TRITON if form == forms.GRANITE else ""]))
        export = [shlex.join(["surgery", "export", folder, "-o", stock])] if stock else []
        return [*export, shlex.join(serve + flags) + (hint and f"    # {hint}")]


def _runs_our_code(model: Architecture) -> bool:
    return model.bundled and "AutoModel" in model.config.get("auto_map", {})


def _latent_obstacles(model: Architecture) -> Iterator[str]:
    shape = next(iter(model.layers_of(LatentShape).values()))
    if forms.rope_scaling(model) != "default":
        yield SCALED_LATENT
    if not ROPE_DIM <= shape.head_dim <= LATENT_HEAD_DIM:
        yield f"Its MLA kernels need heads of size {ROPE_DIM} to {LATENT_HEAD_DIM}. Use --groups."
    if (shape.latent_dim, shape.rope_dim) != (LATENT_DIM, ROPE_DIM):
        yield f"Its MLA kernels need --latent-dim {LATENT_DIM} --rope-dim {ROPE_DIM}."


def _units(shapes: Sequence[LayerShape], context: int, gpus: int) -> Units | None:
    softmax = [shape for shape in shapes if isinstance(shape, SoftmaxShape)]
    return best_units(softmax, context, gpus) if len(softmax) == len(shapes) else None


def _kernel_flags(model: Architecture, serving: Serving) -> tuple[list[str], str]:
    """Those that keep clear of its kernels' limits, and a comment on the GPUs or caches that suit."""
    windows, is_twinned, is_latent = (
        model.layers_of(WindowShape).values(),
        is_divided(model.shapes),
        bool(model.layers_of(LatentShape)),
    )
    has_sinks = is_twinned or any(shape.sink == "logit" for shape in windows)
    flags = ["--tensor-parallel-size", str(serving.gpus)] if serving.gpus > 1 else []
    if serving.needs_float32:
        flags += ["--dtype", "float32"]
    elif has_sinks and model.dtype != "bfloat16":  # it would choose float16, which no sink kernel suits
        flags += ["--dtype", "bfloat16"]
    if windows and serving.context > BATCHED_TOKENS:
        flags += ["--max-num-batched-tokens", str(BATCHED_TOKENS)]
    if has_sinks and not is_twinned and model.query_heads > MOST_SUNK_HEADS * serving.gpus:
        flags += ["--attention-backend", "TRITON_ATTN"]
    on_newer = "on an L4, an H100 or later" if has_sinks or is_latent else ""
    if not serving.cache_dtype:
        eight = "int8_per_token_head" if has_sinks else f"fp8 {on_newer}".strip()
        return flags, f"for an 8-bit cache, add --kv-cache-dtype {eight}"
    flags += ["--kv-cache-dtype", serving.cache_dtype]
    if is_twinned and serving.cache_dtype == "fp8":  # a twin's weights would underflow in Triton's FP8
        return [*flags, "--attention-backend", "FLASH_ATTN"], "on an H100 or later"
    return flags, on_newer if serving.cache_dtype == "fp8" else ""
