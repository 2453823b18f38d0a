"""Work out every layer's shape from the settings, or refuse them, from the config alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from surgery.architecture.model import Architecture
from surgery.architecture.vllm_backend import runs_in_backend
from surgery.engines.base import Engine
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.layer_shape import LayerShape
from surgery.modeling.window_shape import FITTED, WindowShape
from surgery.plans.conflicts import refuse_conflicts
from surgery.plans.entries import given_plan, read_plan
from surgery.plans.heads import grouped_shapes, groups_asked
from surgery.plans.latent import latent_shape
from surgery.plans.layers import take_layers, unnamed_layers
from surgery.plans.linear import linear_shape, widened_shapes, with_value_heads
from surgery.plans.window import shrunk_layers, window_shape
from surgery.settings.convert import DEFAULT_WINDOW, ConvertSettings


@dataclass(frozen=True)
class Request:
    source: Architecture
    settings: ConvertSettings  # with defaults worked out
    converted: Architecture  # its shapes are the plan
    # The layers that a share gave. Until a search has ranked the candidates, they are evenly spaced.
    chosen_layers: list[int] = field(default_factory=list)
    candidates: dict[int, LayerShape] = field(default_factory=dict)  # empty if no search is left to run

    @property
    def context(self) -> int:
        return self.source.context(self.settings.context)

    @property
    def engine(self) -> Engine:
        """That of --for. Without it, a budget keeps to what vLLM serves, if vLLM serves the family."""
        settings, stock = self.settings, self.source.stock_shape
        if settings.engine or not settings.has_budget:
            return ENGINES[settings.engine]
        shapes = *self.source.shapes, window_shape(self.source, stock.kv_heads, DEFAULT_WINDOW, FITTED)
        return ENGINES["vllm" if runs_in_backend(self.source.family, shapes) else None]

    def with_entries(self, entries: Mapping[int, str]) -> "Request":
        return replace(self, converted=self.source.with_shapes(read_plan(self.source, entries)))


def resolve(source: Architecture, settings: ConvertSettings, ranking: Sequence[int] = ()) -> Request:
    """With a budget, every layer is left as it is. `ranking` has layers from the cheapest to convert.

    Where two methods reach a layer, the later converts it. Two shares have one search, with the window as its
    stand-in, and the linear layers take the cheapest.
    """
    refuse_conflicts(source, settings)
    source.context(settings.context)  # refuses one that is too long
    only_pools = settings.default_method == "mean"
    settings = settings.override(method=settings.method or settings.default_method)
    engine = ENGINES[settings.engine]
    unnamed, chosen, candidates = unnamed_layers(source, settings), list[int](), dict[int, LayerShape]()
    free = [layer for layer in dict.fromkeys([*ranking, *unnamed]) if layer in unnamed]

    def take(key: str, among: list[int], stand_in: LayerShape) -> list[int]:
        nonlocal candidates
        layers, is_measured = take_layers(
            source, settings, key, among, engine.worth_converting, bool(ranking)
        )
        if is_measured:
            chosen.extend(layers)
            candidates = dict.fromkeys(sorted({*among, *chosen}), stand_in)
        return layers

    changes = given_plan(source, settings.layers or "")
    if only_pools or settings.groups is not None or settings.keep is not None:
        groups = groups_asked(source, settings)
        settings, changes = settings.override(groups=groups), grouped_shapes(source, groups)
    if settings.latent_dim:
        latent = _latent(source, settings, settings.latent_dim, engine)
        settings = settings.override(
            rope_dim=latent.rope_dim, latent_norm=latent.normed if settings.engine else None
        )
        changes |= {layer: source.placed(latent, layer) for layer in range(source.layers)}
    if settings.linear_layers is not None:
        linear = linear_shape(source, settings)
        layers = take("linear_layers", free, linear)
        if len(layers) == source.layers and settings.groups is not None:
            raise SurgeryError(
                "With every layer linear, there are no K/V heads to group. Leave out --groups."
            )
        changes |= zip(layers, with_value_heads([linear] * len(layers), settings), strict=True)
        candidates = dict.fromkeys(candidates, changes[layers[0]])
        free = [layer for layer in free if layer not in layers]
    if settings.window_layers is not None:
        size, sink = settings.window or DEFAULT_WINDOW, settings.sink or engine.default_sink(source, False)
        window = window_shape(source, settings.groups or source.stock_shape.kv_heads, size, sink)
        changes |= dict.fromkeys(
            take("window_layers", shrunk_layers(source, settings, window, free), window), window
        )
        settings = settings.override(window=size, sink=sink)
    elif sink := settings.sink or "":
        own = source.layers_of(WindowShape).items()
        changes |= {layer: window_shape(source, shape.kv_heads, shape.window, sink) for layer, shape in own}
    if settings.widens:
        changes |= widened_shapes(source, settings)
    return Request(
        source, settings, source.with_shapes(changes), sorted(chosen), {} if ranking else candidates
    )


def _latent(source: Architecture, settings: ConvertSettings, width: int, engine: Engine) -> LatentShape:
    """With what the engine's stock form needs, unless the user has said otherwise."""
    rope_dim, normed = settings.rope_dim, settings.latent_norm
    if engine.latent and width == engine.latent[0]:
        rope_dim = rope_dim or engine.latent[1]
    return latent_shape(source, width, rope_dim, not engine.mixes_layers if normed is None else normed)
