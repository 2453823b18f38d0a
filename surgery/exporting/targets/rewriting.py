"""What every route to a stock architecture has to say, and the parts that they share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from surgery.checkpoint.loading import model_config
from surgery.checkpoint.reader import TensorReader

Tensors = dict[str, Tensor]


class Rewriter(ABC):
    """Tensors come in float32, and are rounded once after they leave."""

    architecture: ClassVar[str]
    blocks: ClassVar[str] = "model.layers"

    def __init__(self, reader: TensorReader) -> None:
        self.model, self.source_config = reader.architecture, model_config(reader.architecture)
        self.tied = reader.head_weight == self.model.embedding_weight

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abstractmethod
    def outside_blocks(self, tensors: Tensors) -> Tensors: ...

    @abstractmethod
    def block(self, tensors: Tensors, layer: int) -> Tensors:
        """Both by their names inside the block."""

    def kept(self, *keys: str) -> dict[str, Any]:
        tokens = "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"
        values = {key: getattr(self.source_config, key, None) for key in (*tokens, *keys)}
        return values | {"tie_word_embeddings": self.tied}

    def kept_as_in_llama(self, *keys: str) -> dict[str, Any]:
        sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        rope = dict(self.source_config.rope_parameters)
        # Older readers look for theta at the top, and take a missing one to be 10,000.
        rotary = {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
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
