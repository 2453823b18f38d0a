"""Which stock architecture can hold a bundled checkpoint, or what is in the way. No torch."""

from collections.abc import Iterator

from surgery.architecture.model import Architecture
from surgery.results.export import Route

QWEN, DEEPSEEK, PHI, BIGCODE = "qwen3_5_text", "deepseek_v3", "phi", "gpt_bigcode"
# Scalings that depend on a frequency alone, and so hold for any subset of them.
SCALINGS_BY_FREQUENCY = "default", "linear", "llama3"


def find_route(model: Architecture) -> Route:
    if not model.bundled:
        return Route(model.family.model_type, None)
    if model.linear:
        model_type, obstacles = QWEN, _against_qwen(model)
    elif model.latent:
        model_type, obstacles = DEEPSEEK, _against_deepseek(model)
    elif model.family.model_type == "gpt_neox":
        model_type, obstacles = PHI, _against_phi(model)
    else:
        model_type, obstacles = BIGCODE, _against_bigcode(model)
    obstacle = next(obstacles, None)
    return Route(None if obstacle else model_type, obstacle)


def rope_scaling(model: Architecture) -> str:
    rope = model.config.get("rope_scaling") or model.config.get("rope_parameters")
    return str(rope.get("rope_type", rope.get("type", "default"))) if isinstance(rope, dict) else "default"


def softmax_interval(model: Architecture) -> int | None:
    """n, if softmax is kept in every n-th layer and no other."""
    kept = [layer for layer in range(model.layers) if layer not in model.linear]
    return kept[0] + 1 if kept and kept == list(range(kept[0], model.layers, kept[0] + 1)) else None


def _against_qwen(model: Architecture) -> Iterator[str]:
    yield from _unlike_llama(model, QWEN, "linear layers", ("Llama", "Mistral", "Qwen2", "Qwen3"))
    shape, *other_shapes = set(model.linear.values())
    if not shape.gated:
        yield f"The linear layers of {QWEN} are gated. Use --mixer gated-delta."
    if len(model.linear) == model.layers:
        yield f"{QWEN} needs one softmax layer at least. Swap fewer layers."
    if other_shapes:
        yield f"{QWEN} has one shape for all linear layers. Use one --value-ratio, or widen to the largest."
    if shape.query_heads > shape.states:
        yield f"{QWEN} has one query for each state. Use --query-heads {shape.states} or fewer."


def _against_deepseek(model: Architecture) -> Iterator[str]:
    assert model.latent is not None
    yield from _unlike_llama(model, DEEPSEEK, "MLA", ("Llama", "Mistral"))
    if not model.latent.normed:
        yield f"{DEEPSEEK} always normalises its latent. Convert with --latent-norm."
    if model.head_dim % model.latent.rope_dim:
        yield f"{DEEPSEEK} spaces its frequencies evenly. Use a --rope-dim that divides {model.head_dim}."
    if (scaling := rope_scaling(model)) not in SCALINGS_BY_FREQUENCY:
        yield f"{DEEPSEEK} cannot repeat {scaling} RoPE scaling on a narrower key. Use --groups."


def _unlike_llama(model: Architecture, target: str, feature: str, titles: tuple[str, ...]) -> Iterator[str]:
    instead = "Use --groups alone."
    if model.family.title not in titles:
        yield f"With {feature}, only these families export: {', '.join(titles)}. {instead}"
    if "o" in model.biases or model.config.get("mlp_bias"):
        yield f"{target} has no place for this model's biases. {instead}"
    if model.config.get("hidden_act", "silu") != "silu":
        yield f"{target} needs SiLU as the activation. {instead}"
    if any(window and window < model.positions for window in model.sliding_windows):
        yield f"{target} has no sliding window. {instead}"


def _against_phi(model: Architecture) -> Iterator[str]:
    if not model.config.get("use_parallel_residual", True):
        yield f"{PHI} runs attention and the MLP side by side, and this GPT-NeoX runs them in turn."


def _against_bigcode(model: Architecture) -> Iterator[str]:
    if model.family.encoder_decoder:
        yield "No stock T5 has a K/V head count."
    if model.kv_heads > 1:
        yield "With learned positions, only MQA has a stock architecture. Use --groups 1."
