"""The rules of an engine. Those of transformers are the base, since it loads every shape. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from surgery.architecture.cache_types import CacheType
from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import FITTED
from surgery.results.export import Route

BUNDLED_CODE = "bundled code"  # the form of a model that is loaded as it is
LOGIT_FAMILIES = "Llama", "Mistral", "Ministral", "Qwen2"  # whose sink logits a stock architecture holds
SCALED_LATENT = (
    "It takes any RoPE scaling in an MLA model for DeepSeek's own. Use --window-layers or --groups."
)


@dataclass(frozen=True)
class Serving:
    """What a server must be told, so that the model is the one that was measured."""

    context: int
    cache_dtype: str | None = None
    needs_float32: bool = False
    gpus: int = 1


class Engine:
    name = version = "transformers"
    tested_forms: tuple[str, ...] = ()  # those that `make test-engines` compares with transformers
    mixes_layers = True  # whether every layer may have any shape of its own
    pads_heads = False  # whether a layer's groups of heads take whole units
    needs_even_spacing = False  # of the softmax layers among linear ones
    latent: tuple[int, int] | None = None  # the only latent and rotary key that it takes
    export_suffix = ""  # of the folder of the form that it loads

    def route(self, model: Architecture, layers_known: bool = True) -> Route:
        """The form in which it loads the model. `layers_known` is False until a search has chosen them."""
        return Route(BUNDLED_CODE if model.bundled else model.family.model_type, None)

    def require(self, model: Architecture, layers_known: bool = True) -> str:
        route = self.route(model, layers_known)
        if route.model_type is None:
            raise SurgeryError(
                f"{self.name} would not load this conversion of {model.name}. {route.obstacle}"
            )
        return route.model_type

    def require_cache(self, model: Architecture, cache: CacheType | None) -> None:
        if cache and (obstacle := self.cache_obstacle(model, cache)):
            raise SurgeryError(f"{self.name} cannot keep this model's cache in {cache.name}. {obstacle}")

    def cache_obstacle(self, model: Architecture, cache: CacheType) -> str | None:
        return None

    def untested_warning(self, model: Architecture) -> str | None:
        if not self.tested_forms or (form := self.require(model)) in self.tested_forms:
            return None
        return f"That {self.version} loads {form} was read from its source, and has not been run."

    def cache_bytes(self, shapes: Sequence[LayerShape], context: int, share: float = 1, gpus: int = 1) -> int:
        """Of one sequence while it decodes, with keys and values in that share of 16 bits."""
        cached = sum(shape.cache_bytes(context, 2) for shape in shapes)
        return round(share * cached) + sum(shape.state_bytes(2) for shape in shapes)

    def sequences_within(
        self, room: float, shapes: Sequence[LayerShape], context: int, share: float, gpus: int
    ) -> int:
        """Of the full context, in that many bytes of cache on all GPUs together."""
        return max(0, int(room / self.cache_bytes(shapes, context, share, gpus)))

    def is_quick(self, shapes: Sequence[LayerShape], context: int, gpus: int) -> bool:
        """Whether it serves these layers without many more kernels and cache groups than usual."""
        return True

    def require_parallel(self, model: Architecture, gpus: int) -> None:
        if not loads_in_parallel(model, gpus):
            raise SurgeryError(
                f"The {model.query_heads} query and {model.largest_shape.cached_heads} K/V heads of "
                f"{model.name} do not divide among {gpus} GPUs. Change --tensor-parallel."
            )

    def default_sink(self, model: Architecture, has_budget: bool) -> str:
        return FITTED if has_budget else "first"

    def worth_converting(self, count: int, layers: int) -> int:
        """The fewest of a model's layers that save as much as `count` of them do."""
        return count

    def export_folder(self, model: Architecture, folder: str) -> str | None:
        """Where the form that it loads goes. None if it loads the model as it is."""
        return None

    def commands(
        self, model: Architecture, folder: str, serving: Serving, exported: bool = False
    ) -> list[str]:
        """Those that serve a model which it loads. With `exported`, the folder holds its stock form."""
        return []


def stock_sink(model: Architecture) -> str:
    """The best that a stock architecture holds."""
    return "logit" if model.family.title in LOGIT_FAMILIES else "none"


def loads_in_parallel(model: Architecture, gpus: int) -> bool:
    """Query heads must split evenly, and K/V heads either split evenly or be replicated evenly."""
    kv_heads = model.largest_shape.cached_heads
    return model.query_heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0)
