"""vLLM loads stock forms, and runs some bundled code in its Transformers backend. No torch."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from surgery.architecture.model import Architecture
from surgery.architecture.vllm_backend import WINDOW_FAMILIES, widening
from surgery.engines import stock_forms as forms
from surgery.engines.base import BUNDLED_CODE, SCALED_LATENT, Engine, Serving, rounded_up, stock_sink
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.results.export import Route

BLOCK = 16
# The one shape that all of its dense CUDA kernels for MLA take.
LATENT_DIM, ROPE_DIM, LATENT_HEAD_DIM = 512, 64, 128
CACHE_DTYPES = {"fp8": "fp8", "q4_0": "int4_per_token_head"}  # its nearest to each of ours
USABLE_MEMORY = 0.9  # of a GPU, for the weights and the cache


class Vllm(Engine):
    name, version = "vllm", "vLLM 0.36"
    tested_forms = "llama", *forms.EXPORTED, BUNDLED_CODE
    export_suffix = "-stock"
    mixes_layers, latent = False, (LATENT_DIM, ROPE_DIM)

    def route(self, model: Architecture, layers_known: bool = True) -> Route:
        route = forms.find_route(
            model, lambda form: _latent_obstacles(model) if form == forms.DEEPSEEK else ()
        )
        runs_our_code = model.bundled and "AutoModel" in model.config.get("auto_map", {})
        return Route(BUNDLED_CODE, None) if route.obstacle and runs_our_code else route

    def cache_bytes(self, shapes: Sequence[LayerShape], context: int, share: float = 1) -> int:
        """With its blocks and its padding, but not its padding of a fixed state."""
        # Layers that differ only in their heads share one group.
        grouped = len({(shape.state_bytes(2), shape.sliding_window) for shape in shapes}) > 1
        widest = max(shape.cached_numbers * widening(shape) for shape in shapes)

        def numbers(shape: LayerShape) -> int:
            own, block = shape.cached_numbers * widening(shape), BLOCK
            window = shape.sliding_window or context
            if grouped and own:  # pages are of one size, so a narrower layer's has more tokens, or padding
                own, block = (widest, block) if widest % own else (own, block * widest // own)
            # A window may straddle one more block.
            return own * min(rounded_up(context, block), rounded_up(window, block) + block)

        layers = Counter((2 * numbers(shape), shape.state_bytes(2), shape.sliding_window) for shape in shapes)
        pairs = zip(_padded(list(layers.values())) if grouped else layers.values(), layers, strict=True)
        return round(sum(count * (cache * share + state) for count, (cache, state, _) in pairs))

    def default_sink(self, model: Architecture, has_budget: bool) -> str:
        return "constant" if has_budget and model.family.title in WINDOW_FAMILIES else stock_sink(model)

    def worth_converting(self, count: int, layers: int) -> int:
        return min(range(1, count + 1), key=lambda each: (_padded([layers - each, each])[0], each))

    def export_folder(self, model: Architecture, folder: str) -> str | None:
        return folder + self.export_suffix if model.bundled and self.require(model) != BUNDLED_CODE else None

    def commands(
        self, model: Architecture, folder: str, serving: Serving, exported: bool = False
    ) -> list[str]:
        stock = None if exported else self.export_folder(model, folder)
        serve = ["vllm", "serve", stock or folder, "--max-model-len", str(serving.context)]
        if self.require(model) == BUNDLED_CODE:
            serve += ["--trust-remote-code", "--model-impl", "transformers"]
        if serving.needs_float32:
            serve += ["--dtype", "float32"]
        if serving.cache_dtype:
            serve += ["--kv-cache-dtype", CACHE_DTYPES[serving.cache_dtype]]
        hint = "" if serving.cache_dtype else "    # for an 8-bit cache, add --kv-cache-dtype fp8"
        export = [shlex.join(["surgery", "export", folder, "-o", stock])] if stock else []
        return [*export, shlex.join(serve) + hint]


def loads_in_parallel(model: Architecture, gpus: int) -> bool:
    """Query heads must split evenly, and K/V heads either split evenly or be replicated evenly."""
    kv_heads = model.largest_shape.cached_heads
    return model.query_heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0)


def _padded(counts: list[int]) -> list[int]:
    """It puts each kind of layer in groups of one size, and pads each kind's last group."""
    fewest, most = min(filter(None, counts)), max(counts)
    return [rounded_up(count, most if most < 1.5 * fewest else fewest) for count in counts]


def _latent_obstacles(model: Architecture) -> Iterator[str]:
    shape = next(iter(model.layers_of(LatentShape).values()))
    if forms.rope_scaling(model) != "default":
        yield SCALED_LATENT
    if not ROPE_DIM <= shape.head_dim <= LATENT_HEAD_DIM:
        yield f"Its MLA kernels need heads of size {ROPE_DIM} to {LATENT_HEAD_DIM}. Use --groups."
    if (shape.latent_dim, shape.rope_dim) != (LATENT_DIM, ROPE_DIM):
        yield f"Its MLA kernels need --latent-dim {LATENT_DIM} --rope-dim {ROPE_DIM}."
