"""The interface of an export target, and the helpers that targets share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from surgery.architecture.model import Architecture, rope_settings
from surgery.checkpoint.reader import TensorReader
from surgery.exporting.gguf_file import Metadata
from surgery.settings.choices import Engine

Tensors = dict[str, Tensor]


class ExportTarget(ABC):
    """Each target subclasses this, and is listed in registry.py.

    The class says which models it can hold. An instance rewrites one, from tensors in float32.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    blocks: ClassVar[str] = "model.layers"
    converter_flags: ClassVar[tuple[str, ...]] = ()  # for llama.cpp's, where it has them
    holds_windows: ClassVar[bool] = False  # those that a conversion adds

    @classmethod
    @abstractmethod
    def suits(cls, model: Architecture) -> bool:
        """Whether it has the model's kinds of layer. If so, its obstacles are worth showing."""

    @classmethod
    @abstractmethod
    def obstacles(cls, model: Architecture) -> Iterator[str]:
        """Each a sentence or two, with what would export instead."""

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        """engines.py says which of the routes that are left have been run."""
        return iter(())

    @classmethod
    def for_converter(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The export's config, as llama.cpp's converter must see it."""
        return config

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        """With whatever that converter gets wrong or leaves out."""
        return metadata

    def __init__(self, reader: TensorReader) -> None:
        from surgery.checkpoint.loading import model_config  # slow, and pooling only asks for obstacles

        self.model, self.source_config = reader.architecture, model_config(reader.architecture)
        self.tied = reader.head_weight == self.model.embedding_weight

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abstractmethod
    def outside_blocks(self, tensors: Tensors) -> Tensors: ...

    @abstractmethod
    def block(self, tensors: Tensors, layer: int) -> Tensors:
        """Both by their names inside the block."""

    def with_own_head(self, tensors: Tensors) -> Tensors:
        """For an engine that never ties the head to the embedding."""
        return {"lm_head.weight": tensors[self.model.embedding_weight].clone()} | tensors

    def kept(self, *keys: str) -> dict[str, Any]:
        tokens = "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"
        values = {key: getattr(self.source_config, key, None) for key in (*tokens, *keys)}
        return values | {"tie_word_embeddings": self.tied}

    def kept_as_in_llama(self, *keys: str) -> dict[str, Any]:
        sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        rotary = {"rope_parameters": dict(self.source_config.rope_parameters)}
        return self.kept(*sizes, "hidden_act", "max_position_embeddings", *keys) | rotary


def renamed(tensors: Tensors, prefixes: dict[str, str]) -> Tensors:
    """By the first prefix that matches."""

    def rename(name: str) -> str:
        old = next(filter(name.startswith, prefixes), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def fill_biases(tensors: Tensors, *modules: str) -> None:
    for module in modules:
        weight = tensors[f"{module}.weight"]
        tensors.setdefault(f"{module}.bias", weight.new_zeros(len(weight)))


def rope_scaling(model: Architecture) -> str:
    return str(rope_settings(model.config)["rope_type"])


def unlike_llama(model: Architecture, target: str, feature: str, titles: tuple[str, ...]) -> Iterator[str]:
    instead = "Use --groups alone."
    if model.family.title not in titles:
        yield f"With {feature}, only these families export: {', '.join(titles)}. {instead}"
    if "o" in model.biases or model.config.get("mlp_bias"):
        yield f"{target} has no place for this model's biases. {instead}"
    if model.config.get("hidden_act", "silu") != "silu":
        yield f"{target} needs SiLU as the activation. {instead}"
    if any(window and window < model.positions for window in model.sliding_windows):
        yield f"{target} has no sliding window. {instead}"
