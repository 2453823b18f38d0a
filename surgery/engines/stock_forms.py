"""Which stock architectures can hold a model. Each obstacle says what would export instead. No torch."""

from collections.abc import Callable, Iterable, Iterator

from surgery.architecture.model import Architecture, rope_settings
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.modeling.window_shape import WindowShape
from surgery.results.export import Route
from surgery.settings.convert import SUMMARISED_SINKS

QWEN, DEEPSEEK, PHI, BIGCODE = "qwen3_5_text", "deepseek_v3", "phi", "gpt_bigcode"
MINISTRAL, QWEN2, MELLUM, GRANITE = "ministral", "qwen2", "mellum", "granite_swa"
EXPORTED = GRANITE, MINISTRAL, QWEN2, MELLUM, DEEPSEEK, QWEN, PHI, BIGCODE
LLAMA_LIKE = "Llama", "Mistral", "Ministral"
# The families and the sinks that each form with windows holds, the plainest first.
WINDOW_FORMS = {
    MINISTRAL: (LLAMA_LIKE, {"none"}),
    QWEN2: (("Qwen2",), {"none"}),
    MELLUM: (("Qwen3",), {"none"}),
    GRANITE: ((*LLAMA_LIKE, "Qwen2"), {"logit", "none"}),
}
# Scalings that depend on a frequency alone, and so hold for any subset of them.
SCALINGS_BY_FREQUENCY = "default", "linear", "llama3"


def find_route(model: Architecture, engine_obstacles: Callable[[str], Iterable[str]] = lambda _: ()) -> Route:
    """The first form that holds the model and that the engine loads, or else the first obstacle."""
    if any(shape.global_heads for shape in model.layers_of(WindowShape).values()):
        return Route(
            None, "No stock architecture has windows by head. For whole layers, give --for llama.cpp."
        )
    if len({(type(s) is LatentShape, s.cached_numbers) for s in model.shapes if s.cached_numbers}) > 1:
        return Route(
            None, "Its layers cache different sizes, which no stock architecture holds. Convert with --for."
        )
    obstacles = {form: next(found, None) for form, found in _forms(model).items()}
    of_open_forms = {
        form: next(iter(engine_obstacles(form)), None) for form in obstacles if not obstacles[form]
    }
    if form := next((form for form, obstacle in of_open_forms.items() if not obstacle), None):
        return Route(form, None)
    first = next(iter((of_open_forms or obstacles).values()), "No stock architecture has its kinds of layer.")
    return Route(None, first)


def rope_scaling(model: Architecture) -> str:
    return str(rope_settings(model.config)["rope_type"])


def effective_windows(model: Architecture) -> list[int | None]:
    return [window if window and window < model.positions else None for window in model.sliding_windows]


def softmax_interval(model: Architecture) -> int | None:
    """n, if softmax is kept in every n-th layer and no other."""
    kept = sorted(set(range(model.layers)) - model.layers_of(LinearShape).keys())
    return kept[0] + 1 if kept and kept == list(range(kept[0], model.layers, kept[0] + 1)) else None


def layers_between(model: Architecture, interval: int) -> str:
    """The --linear-layers that keeps softmax in every `interval`-th layer."""
    return ",".join(str(layer) for layer in range(model.layers) if (layer + 1) % interval)


def _forms(model: Architecture) -> dict[str, Iterator[str]]:
    """Those that have the model's kinds of layer, with their obstacles."""
    linear, latent = model.layers_of(LinearShape), model.layers_of(LatentShape)
    if not model.bundled:
        return {model.family.model_type: iter(())}
    if sinks := {shape.sink for shape in model.layers_of(WindowShape).values()}:
        return {
            form: _window_obstacles(model, form, sinks)
            for form, (titles, held) in WINDOW_FORMS.items()
            if model.family.title in titles and sinks <= {*SUMMARISED_SINKS, *held}
        }
    if linear and not latent:
        return {QWEN: _qwen_obstacles(model)}
    if latent and not linear:
        return {DEEPSEEK: _deepseek_obstacles(model, next(iter(latent.values())))}
    if model.all_softmax and model.family.model_type == "gpt_neox":
        return {PHI: _phi_obstacles(model)}
    return {BIGCODE: _bigcode_obstacles(model)} if model.all_softmax and not model.family.rotary else {}


def _window_obstacles(model: Architecture, form: str, sinks: set[str]) -> Iterator[str]:
    if sinks.intersection(SUMMARISED_SINKS):
        sink = "none" if form == MELLUM else "logit"
        refit = f"surgery convert MODEL --sink {sink}"
        yield f"No stock architecture has a window's summary. Refit it with `{refit}`."
    if not all(isinstance(shape, SoftmaxShape) for shape in model.shapes):
        yield f"{form} has no latent or linear layers beside windows. Use them alone, or with --groups."
    if len(set(effective_windows(model)) - {None}) > 1:
        yield f"{form} has one size of window, and this model's own differs from --window."
    if form == MINISTRAL and (model.biases or model.config.get("mlp_bias")):
        yield f"{form} has no place for this model's biases."


def _qwen_obstacles(model: Architecture) -> Iterator[str]:
    yield from _unlike_llama(model, QWEN, "linear layers", (*LLAMA_LIKE, "Qwen2", "Qwen3"))
    linear = model.layers_of(LinearShape)
    shape, *other_shapes = set(linear.values())
    if not shape.gated:
        yield f"The linear layers of {QWEN} are gated. Use --mixer gated-delta."
    if len(linear) == model.layers:
        yield f"{QWEN} needs one softmax layer at least. Swap fewer layers."
    if other_shapes:
        yield f"{QWEN} has one shape for all linear layers. Use one --value-ratio, or widen them all."
    if shape.query_heads > shape.states:
        yield f"{QWEN} has one query for each state. Use --query-heads {shape.states} or fewer."


def _deepseek_obstacles(model: Architecture, shape: LatentShape) -> Iterator[str]:
    yield from _unlike_llama(model, DEEPSEEK, "MLA", LLAMA_LIKE)
    if not shape.normed:
        yield f"{DEEPSEEK} always normalises its latent. Convert with --latent-norm."
    if shape.rope_dim > model.head_dim:
        yield f"{DEEPSEEK} uses each frequency once. Use a --rope-dim of {model.head_dim} or less."
    if (scaling := rope_scaling(model)) not in SCALINGS_BY_FREQUENCY:
        yield f"{DEEPSEEK} cannot repeat {scaling} RoPE scaling on a narrower key. Use --groups."


def _phi_obstacles(model: Architecture) -> Iterator[str]:
    if not model.config.get("use_parallel_residual", True):
        yield f"{PHI} runs attention and the MLP side by side, and this GPT-NeoX runs them in turn."


def _bigcode_obstacles(model: Architecture) -> Iterator[str]:
    if model.family.encoder_decoder:
        yield "No stock T5 has a K/V head count."
    if model.largest_shape.cached_heads > 1:
        yield "With learned positions, only MQA has a stock architecture. Use --groups 1."


def _unlike_llama(model: Architecture, form: str, feature: str, titles: tuple[str, ...]) -> Iterator[str]:
    instead = "Use --groups alone."
    if model.family.title not in titles:
        yield f"With {feature}, only these families export: {', '.join(titles)}. {instead}"
    if "o" in model.biases or model.config.get("mlp_bias"):
        yield f"{form} has no place for this model's biases. {instead}"
    if model.config.get("hidden_act", "silu") != "silu":
        yield f"{form} needs SiLU as the activation. {instead}"
    if any(effective_windows(model)):
        yield f"{form} has no sliding window. {instead}"
