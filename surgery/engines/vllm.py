"""vLLM loads stock forms, and runs some bundled code in its Transformers backend. No torch."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from surgery.architecture.model import Architecture
from surgery.engines import stock_forms as forms
from surgery.engines.base import BUNDLED_CODE, SCALED_LATENT, Engine, Serving, stock_sink
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.modeling.vllm_cache import Entry, Units, allocate, best_units, is_divided, padded
from surgery.modeling.window_shape import FITTED
from surgery.results.export import Route

# The one shape that all of its dense CUDA kernels for MLA take.
LATENT_DIM, ROPE_DIM, LATENT_HEAD_DIM = 512, 64, 128
CACHE_DTYPES = {"fp8": "fp8", "q4_0": "int4_per_token_head"}  # its nearest to each of ours
# Those whose windows by head `make test-engines` also runs on two ranks.
WINDOW_FAMILIES = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "olmo2", "phi3"
USABLE_MEMORY = 0.9  # of a GPU, for the weights and the cache


class Vllm(Engine):
    name, version = "vllm", "vLLM 0.36"
    tested_forms = "llama", *forms.EXPORTED, BUNDLED_CODE
    export_suffix = "-stock"
    mixes_layers, pads_heads, latent = False, True, (LATENT_DIM, ROPE_DIM)

    def route(self, model: Architecture, layers_known: bool = True) -> Route:
        route = forms.find_route(
            model, lambda form: _latent_obstacles(model) if form == forms.DEEPSEEK else ()
        )
        runs_our_code = model.bundled and "AutoModel" in model.config.get("auto_map", {})
        return Route(BUNDLED_CODE, None) if route.obstacle and runs_our_code else route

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

    def export_folder(self, model: Architecture, folder: str) -> str | None:
        return folder + self.export_suffix if model.bundled and self.require(model) != BUNDLED_CODE else None

    def commands(
        self, model: Architecture, folder: str, serving: Serving, exported: bool = False
    ) -> list[str]:
        stock = None if exported else self.export_folder(model, folder)
        serve = ["vllm", "serve", stock or folder, "--max-model-len", str(serving.context)]
        if self.require(model) == BUNDLED_CODE:
            serve += ["--trust-remote-code", "--model-impl", "transformers"]
        is_twinned = is_divided(model.shapes)  # its twins' weights underflow in float16, and in Triton's FP8
        if serving.needs_float32:
            serve += ["--dtype", "float32"]
        elif is_twinned and model.dtype != "bfloat16":
            serve += ["--dtype", "bfloat16"]
        if serving.gpus > 1:
            serve += ["--tensor-parallel-size", str(serving.gpus)]
        hint = (
            f"    # for an 8-bit cache, add --kv-cache-dtype {'int8_per_token_head' if is_twinned else 'fp8'}"
        )
        if serving.cache_dtype:
            serve, hint = [*serve, "--kv-cache-dtype", CACHE_DTYPES[serving.cache_dtype]], ""
        if is_twinned and serving.cache_dtype == "fp8":
            serve, hint = [*serve, "--attention-backend", "FLASH_ATTN"], "    # on an H100 or later"
        export = [shlex.join(["surgery", "export", folder, "-o", stock])] if stock else []
        return [*export, shlex.join(serve) + hint]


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
