"""llama.cpp loads stock forms, from a GGUF file. No torch."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from surgery.architecture.cache_types import CACHE_TYPES, CacheType, cache_for
from surgery.architecture.model import Architecture
from surgery.engines import stock_forms as forms
from surgery.engines.base import SCALED_LATENT, Engine, Serving, stock_sink
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.vllm_cache import rounded_up
from surgery.results.export import Route

BLOCK, BATCH = 256, 512  # a window also holds the tokens of one batch
USERS = 4
FLASH_LATENTS = {(512, 64): 1, (256, 64): 32, (128, 64): 8}  # and what their heads must be a multiple of
PREFIX_LOSS = (
    "With windows, llama-server reads a shared system prompt again for each new chat. `--swa-full` would "
    "reuse it, but gives up the smaller cache."
)
UNQUANTISED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class LlamaCpp(Engine):
    name, version = "llama.cpp", "llama.cpp f5e6915c2"
    tested_forms = "llama", forms.GRANITE, forms.MELLUM, forms.DEEPSEEK, forms.QWEN, forms.BIGCODE
    export_suffix = "-gguf"
    mixes_layers, needs_even_spacing = False, True

    def route(self, model: Architecture, layers_known: bool = True) -> Route:
        return forms.find_route(model, partial(_obstacles, model, layers_known))

    def cache_bytes(self, shapes: Sequence[LayerShape], context: int, share: float = 1, gpus: int = 1) -> int:
        held = (
            rounded_up(min(context, (shape.sliding_window or context) + BATCH), BLOCK) for shape in shapes
        )
        cached = sum(2 * shape.cached_numbers * tokens for shape, tokens in zip(shapes, held, strict=True))
        return round(share * cached) + sum(shape.state_bytes(2) for shape in shapes)

    def default_sink(self, model: Architecture, has_budget: bool) -> str:
        return stock_sink(model)

    def cache_obstacle(self, model: Architecture, cache: CacheType) -> str | None:
        for shape in model.layers_of(LatentShape).values():
            heads = FLASH_LATENTS.get((shape.latent_dim, shape.rope_dim))
            if not cache.block or not heads or shape.query_heads % heads:
                return (
                    "A rounded latent needs q8_0 or q4_0, and flash attention. On a GPU, that takes 512+64, "
                    "256+64 with a multiple of 32 heads, or 128+64 with a multiple of 8."
                )
        if cache.block and model.head_dim % cache.block and not model.layers_of(LatentShape):
            return f"Its heads must be a multiple of {cache.block} in size."
        return None

    def export_folder(self, model: Architecture, folder: str) -> str:
        return folder + self.export_suffix

    def commands(
        self, model: Architecture, folder: str, serving: Serving, exported: bool = False
    ) -> list[str]:
        if exported and model.bundled:  # its GGUF is made from the model before the export
            return []
        cache = cache_for(serving.cache_dtype, self.name)
        if cache and (
            self.cache_obstacle(model, cache) or (cache.bits < 8 and cache.name != serving.cache_dtype)
        ):
            return []  # it was measured with a cache that llama.cpp lacks
        gguf = self.export_folder(model, folder)
        file = f"{gguf}/{Path(folder).name}-{UNQUANTISED[model.dtype]}.gguf"
        return [
            shlex.join(["surgery", "export", folder, "--gguf", "-o", gguf]),
            server_command(model, file, serving),
        ]


def server_command(model: Architecture, file: str, serving: Serving) -> str:
    """With a count of slots, each gets a cache of its own, which is the one that `cache_bytes` counts."""
    serve = ["llama-server", "-m", file, "-np", str(USERS), "-c", str(USERS * serving.context)]
    # It would keep 32 copies of each slot's windows or state. A window has spare room to go back in.
    if any(shape.sliding_window or shape.recurrent for shape in model.shapes):
        serve += ["--ctx-checkpoints", "2" if any(shape.recurrent for shape in model.shapes) else "0"]
    serve += ["--cache-ram", "0"]
    hint = f"    # {USERS} users"
    if cache := cache_for(serving.cache_dtype, LlamaCpp.name):
        serve += ["-ctk", cache.name, "-ctv", cache.name]
    elif not LlamaCpp().cache_obstacle(model, CACHE_TYPES["q8_0"]):
        hint += "; for an 8-bit cache, add -ctk q8_0 -ctv q8_0"
    return shlex.join(serve) + hint


def _obstacles(model: Architecture, layers_known: bool, form: str) -> Iterator[str]:
    scaled = forms.rope_scaling(model) != "default"
    if form == forms.PHI and model.largest_shape.cached_heads < model.query_heads:
        yield "Its converter ignores the K/V head count of the Phi architecture."
    if not model.bundled:
        return
    if form in (forms.MINISTRAL, forms.QWEN2):
        yield "It would load this architecture and drop its windows in silence."
    if form == forms.MELLUM and (model.biases or scaled):
        yield "Its only architecture with windows and Q/K norms has no biases or RoPE scaling."
    if form == forms.DEEPSEEK and scaled:
        yield SCALED_LATENT
    if form == forms.QWEN:
        yield from _linear_obstacles(model, layers_known)
    if form == forms.BIGCODE:
        activation = model.config.get(
            "activation_function", "relu" if model.family.title == "OPT" else "gelu"
        )
        if "gelu" not in activation or model.mlp_width != 4 * model.hidden:
            yield f"It takes the MLP of {forms.BIGCODE} to be GELU, four times as wide as the model."


def _linear_obstacles(model: Architecture, layers_known: bool) -> Iterator[str]:
    shapes = model.layers_of(LinearShape).values()
    if model.biases:
        yield f"It has no Q, K or V biases in {forms.QWEN}. Use --window-layers or --groups."
    if forms.rope_scaling(model) != "default":
        yield f"Its converter does not carry RoPE scaling over to {forms.QWEN}. Use --groups alone."
    if any(shape.key_dim != shape.value_dim for shape in shapes):
        yield "It needs --key-dim and --value-dim to be equal."
    if not (layers_known and forms.softmax_interval(model)):
        layers = forms.layers_between(model, max(2, round(model.layers / (model.layers - len(shapes)))))
        yield f"It needs the softmax layers evenly spaced. Use --linear-layers {layers}."
