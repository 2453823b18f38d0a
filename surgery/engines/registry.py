"""The engines, by the names that --for takes. No torch."""

from surgery.architecture.model import Architecture
from surgery.engines.base import Engine, Serving
from surgery.engines.llama_cpp import LlamaCpp
from surgery.engines.vllm import Vllm

ENGINES: dict[str | None, Engine] = {
    None: Engine(),
    Engine.name: Engine(),
    Vllm.name: Vllm(),
    LlamaCpp.name: LlamaCpp(),
}


def serve_commands(
    model: Architecture, folder: str, serving: Serving, exported: bool = False
) -> dict[str, list[str]]:
    """For each engine that loads the model."""
    loading = (engine for engine in ENGINES.values() if engine.route(model).model_type)
    commands = {engine.name: engine.commands(model, folder, serving, exported) for engine in loading}
    return {name: lines for name, lines in commands.items() if lines}
