"""What each serving engine loads, as read from the source of vLLM 0.35 and llama.cpp b9222. No torch."""

from collections.abc import Iterator

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.exporting.targets.registry import (
    BIGCODE,
    DEEPSEEK,
    PHI,
    QWEN,
    find_route,
    rope_scaling,
    softmax_interval,
)
from surgery.settings.choices import Engine

# The latent, the rotary key and a head: the one shape that all of vLLM's dense CUDA kernels for MLA take.
VLLM_LATENT = 512, 64, 128


def require_engine(model: Architecture, engine: Engine, layers_known: bool = True) -> None:
    """`layers_known` is False while the linear layers have yet to be chosen by measurement."""
    route = find_route(model)
    if engine == "vllm":
        obstacles = _against_vllm(model, route.model_type)
    else:
        obstacles = _against_llama_cpp(model, route.model_type, layers_known)
    if obstacle := route.obstacle or next(obstacles, None):
        raise SurgeryError(f"{engine} would not load this conversion of {model.name}. {obstacle}")


def layers_between(model: Architecture, interval: int) -> str:
    """The --linear-layers that keeps softmax in every `interval`-th layer."""
    return ",".join(str(layer) for layer in range(model.layers) if (layer + 1) % interval)


def _against_vllm(model: Architecture, model_type: str | None) -> Iterator[str]:
    if model_type == DEEPSEEK and (latent := model.latent):
        if latent.head_dim != VLLM_LATENT[2]:
            yield f"Its MLA kernels need heads of size {VLLM_LATENT[2]}, not {latent.head_dim}. Use --groups."
        if rope_scaling(model) != "default":
            yield "It reads any RoPE scaling in an MLA model as DeepSeek's own. Use --groups."
        if (latent.latent_dim, latent.rope_dim) != VLLM_LATENT[:2]:
            yield "Its MLA kernels need --latent-dim {} --rope-dim {}.".format(*VLLM_LATENT)


def _against_llama_cpp(model: Architecture, model_type: str | None, layers_known: bool) -> Iterator[str]:
    if model_type == DEEPSEEK:
        yield "It needs MLA's queries compressed too. Use --groups or --linear-layers."
    if model_type == PHI and model.kv_heads < model.query_heads:
        yield "Its converter ignores the K/V head count of the Phi architecture."
    if model_type == BIGCODE and (
        "gelu"
        not in model.config.get("activation_function", "relu" if model.family.title == "OPT" else "gelu")
        or model.mlp_width != 4 * model.hidden
    ):
        yield f"It takes the MLP of {BIGCODE} to be GELU, four times as wide as the model."
    if model_type == QWEN:
        if rope_scaling(model) != "default":
            yield f"Its converter does not carry RoPE scaling over to {QWEN}. Use --groups alone."
        if any(shape.key_dim != shape.value_dim for shape in model.linear.values()):
            yield "It needs --key-dim and --value-dim to be equal."
        if not (layers_known and softmax_interval(model)):
            interval = max(2, round(model.layers / (model.layers - len(model.linear))))
            layers = layers_between(model, interval)
            yield f"It needs the softmax layers evenly spaced. Use --linear-layers {layers}."
