"""Whether an engine serves a model, how that is known, and the commands that do it."""

import shlex
from pathlib import Path

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.exporting.gguf import UNQUANTISED
from surgery.exporting.targets.registry import TARGETS, find_route, open_targets
from surgery.results.export import Route
from surgery.settings.choices import Engine

BACKEND = "bundled code"  # in place of a stock form: vLLM runs it in its Transformers backend
ENGINE_VERSIONS: dict[Engine, str] = {"vllm": "vLLM 0.36", "llama.cpp": "llama.cpp f5e6915c2"}
# The stock forms that `make test-engines` compares with transformers. Any other is read from the engine's
# source.
TESTED_FORMS: dict[Engine, tuple[str, ...]] = {
    "vllm": (
        "llama",
        "granite_swa",
        "ministral",
        "qwen2",
        "mellum",
        "deepseek_v3",
        "qwen3_5_text",
        "phi",
        "gpt_bigcode",
        BACKEND,
    ),
    "llama.cpp": ("llama", "granite_swa", "mellum", "deepseek_v3", "qwen3_5_text", "gpt_bigcode"),
}


def engine_route(model: Architecture, engine: Engine, layers_known: bool = True) -> Route:
    """`layers_known` is False while the layers have yet to be chosen by measurement."""
    route = _stock_route(model, engine, layers_known)
    runs_our_code = engine == "vllm" and model.bundled and "AutoModel" in model.config.get("auto_map", {})
    return Route(BACKEND, None) if route.obstacle and runs_our_code else route


def _stock_route(model: Architecture, engine: Engine, layers_known: bool) -> Route:
    route = find_route(model)
    if route.obstacle or model.family.encoder_decoder or model.family.linear_module:
        return route
    names = open_targets(model) if model.bundled else [str(route.model_type)]
    # A stock family may share its name with a target for windows, which it has none of.
    targets = {
        name: TARGETS[name]
        for name in names
        if name in TARGETS and TARGETS[name].holds_windows <= model.bundled
    }
    obstacles = {
        name: next(target.engine_obstacles(model, engine, layers_known), None)
        for name, target in targets.items()
    }
    name = next((name for name in names if not obstacles.get(name)), None)
    return Route(name, None if name else obstacles[names[0]])


def require_engine(model: Architecture, engine: Engine, layers_known: bool = True) -> str:
    """The stock form that it loads."""
    route = engine_route(model, engine, layers_known)
    if route.model_type is None:
        raise SurgeryError(f"{engine} would not load this conversion of {model.name}. {route.obstacle}")
    return route.model_type


def untested_warning(model: Architecture, engine: Engine) -> str | None:
    if (form := require_engine(model, engine)) in TESTED_FORMS[engine]:
        return None
    return f"That {ENGINE_VERSIONS[engine]} loads {form} was read from its source, and has not been run."


def export_folder(model: Architecture, engine: Engine, folder: str) -> str | None:
    """Where the form that the engine loads goes. None if it loads the model as it is."""
    if engine == "llama.cpp":
        return f"{folder}-gguf"
    return f"{folder}-stock" if model.bundled and require_engine(model, engine) != BACKEND else None


def serve_commands(
    model: Architecture, folder: str, context: int, exported: bool = False
) -> dict[str, list[str]]:
    """For each engine that loads it. With `exported`, the folder already holds its stock form."""
    commands, name = {}, Path(folder).name
    if form := engine_route(model, "vllm").model_type:
        stock = folder if exported else export_folder(model, "vllm", folder) or folder
        own_code = ["--trust-remote-code", "--model-impl", "transformers"] * (form == BACKEND)
        export = [shlex.join(["surgery", "export", folder, "-o", stock])] * (stock != folder)
        serve = shlex.join(["vllm", "serve", stock, "--max-model-len", str(context), *own_code])
        commands["vllm"] = [*export, f"{serve}    # for an 8-bit cache, add --kv-cache-dtype fp8"]
    if engine_route(model, "llama.cpp").model_type and not (exported and model.bundled):
        gguf = str(export_folder(model, "llama.cpp", folder))
        export = [shlex.join(["surgery", "export", folder, "--gguf", "-o", gguf])]
        file = f"{gguf}/{name}-{UNQUANTISED[model.dtype]}.gguf"
        commands["llama.cpp"] = [*export, llama_server_command(file, context)]
    return commands


def llama_server_command(file: str, context: int) -> str:
    serve = shlex.join(["llama-server", "-m", file, "-c", str(context)])
    return f"{serve}    # for an 8-bit cache, add -ctk q8_0 -ctv q8_0"
