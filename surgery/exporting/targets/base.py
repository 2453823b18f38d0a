"""The interface of an export target, and the helpers that targets share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import model_config
from surgery.checkpoint.reader import TensorReader
from surgery.exporting.gguf_file import Metadata

Tensors = dict[str, Tensor]


class ExportTarget(ABC):
    """Rewrites one model, from tensors in float32. engines/stock_forms.py says which models each can hold."""

    blocks: ClassVar[str] = "model.layers"
    converter_flags: ClassVar[tuple[str, ...]] = ()  # for llama.cpp's

    @classmethod
    def for_converter(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The export's config, as llama.cpp's converter must see it."""
        return config

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        """With whatever that converter gets wrong or leaves out."""
        return metadata

    def __init__(self, reader: TensorReader) -> None:
        self.model, self.source_config = reader.architecture, model_config(reader.architecture)
        self.tied = reader.head_weight == self.model.embedding_weight

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        return tensors

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        """Both by their names inside the block."""
        return tensors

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
