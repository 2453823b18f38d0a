"""Windowed models as stock architectures: Granite for sink logits, and others for plain windows."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from surgery.architecture.model import Architecture
from surgery.exporting.gguf_file import Metadata, encoded
from surgery.exporting.targets.base import ExportTarget, Tensors, fill_biases, rope_scaling
from surgery.modeling.softmax_shape import SINK_LOGITS, SoftmaxShape
from surgery.settings.choices import Engine
from surgery.settings.convert import SUMMARISED_SINKS
from surgery.transforms.window import LOGIT_FAMILIES, window_shapes

NO_SINK = -1e4  # a logit that takes no attention


def _unlike_one_window(model: Architecture, target: str) -> Iterator[str]:
    if any(shape.sink in SUMMARISED_SINKS for shape in window_shapes(model).values()):
        sink = "logit" if model.family.title in LOGIT_FAMILIES else "none"
        yield (
            "No stock architecture keeps a window's first tokens. Refit it with `surgery convert MODEL "
            f"--sink {sink}`."
        )
    if not all(isinstance(shape, SoftmaxShape) for shape in model.shapes):
        yield (
            f"{target} has no latent or linear layers beside its windows. Use windows alone, or with "
            "--groups."
        )
    if len(set(_windows(model)) - {None}) > 1:
        yield f"{target} has one size of window, and this model's own differs from --window."


def _windows(model: Architecture) -> list[int | None]:
    return [window if window and window < model.positions else None for window in model.sliding_windows]


class _Windowed(ExportTarget):
    holds_windows = True
    titles: ClassVar[tuple[str, ...]]
    sinks: ClassVar[tuple[str, ...]] = ("none",)

    @classmethod
    def suits(cls, model: Architecture) -> bool:
        sinks = {shape.sink for shape in window_shapes(model).values()}
        return model.family.title in cls.titles and bool(sinks) and sinks <= {*SUMMARISED_SINKS, *cls.sinks}

    @classmethod
    def obstacles(cls, model: Architecture) -> Iterator[str]:
        return _unlike_one_window(model, cls.model_type)

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        if engine == "llama.cpp":
            yield "It would load this architecture and drop its windows in silence."

    def config(self) -> dict[str, Any]:
        windows = _windows(self.model)
        return self.kept_as_in_llama("rms_norm_eps", "num_key_value_heads") | {
            "head_dim": self.model.head_dim,
            "sliding_window": max(filter(None, windows)),
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        return tensors

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        return tensors


class Ministral(_Windowed):
    model_type, architecture, titles = "ministral", "MinistralForCausalLM", ("Llama", "Mistral", "Ministral")

    @classmethod
    def obstacles(cls, model: Architecture) -> Iterator[str]:
        yield from super().obstacles(model)
        if model.biases or model.config.get("mlp_bias"):
            yield "ministral has no place for this model's biases."


class Qwen2Windows(_Windowed):
    model_type, architecture, titles = "qwen2", "Qwen2ForCausalLM", ("Qwen2",)

    def config(self) -> dict[str, Any]:
        return super().config() | {"use_sliding_window": True, "max_window_layers": self.model.layers}


class Mellum(_Windowed):
    """Qwen3 under another name, since vLLM's own Qwen3 ignores `layer_types` in silence."""

    model_type, architecture, titles = "mellum", "MellumForCausalLM", ("Qwen3",)

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        if engine == "llama.cpp" and (model.biases or rope_scaling(model) != "default"):
            yield (
                "Its only architecture with windows and Q/K norms has no biases, and no RoPE scaling in "
                "windows."
            )

    @classmethod
    def for_converter(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = {"rope_parameters": config["rope_parameters"]["full_attention"]}
        return (
            config
            | rope
            | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True}
        )

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        """llama.cpp's Qwen3 has no windows.

        Its Step 3.5 has the same tensors, and halves a full layer's RoPE.
        """
        windows, renamed = (
            _windows(model),
            {re.sub(r"^qwen3\.", "step35.", key): value for key, value in metadata.items()},
        )
        return renamed | {
            "general.architecture": encoded("step35"),
            "step35.attention.sliding_window": encoded(max(filter(None, windows))),
            "step35.attention.sliding_window_pattern": encoded(list(map(bool, windows))),
            "step35.rope.freq_base_swa": renamed["step35.rope.freq_base"],
            "step35.rope.dimension_count": encoded(2 * model.head_dim),
            "step35.rope.dimension_count_swa": encoded(model.head_dim),
            "step35.expert_feed_forward_length": encoded(model.mlp_width),
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        return self.with_own_head(tensors)

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = (
            super().config() | self.kept("attention_bias") | {"tie_word_embeddings": False}
        )
        rope = {name: dict(config["rope_parameters"]) for name in ("full_attention", "sliding_attention")}
        return config | {"mlp_layer_types": ["dense"] * self.model.layers, "rope_parameters": rope}


class Granite(_Windowed):
    model_type, architecture = "granite_swa", "GraniteSWAForCausalLM"
    titles, sinks = LOGIT_FAMILIES, ("logit", "none")

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        return iter(())

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        # The converter takes a Granite's head size to be hidden / heads.
        keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return metadata | {f"{cls.model_type}.{key}": encoded(model.head_dim) for key in keys}

    def config(self) -> dict[str, Any]:
        biases = {"attention_bias": True, "mlp_bias": bool(self.model.config.get("mlp_bias"))}
        ones = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
        return super().config() | biases | ones | {"attention_multiplier": self.model.head_dim**-0.5}

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        fill_biases(tensors, *(f"self_attn.{part}_proj" for part in "qkvo"))
        return {f"self_attn.{SINK_LOGITS}": torch.full((self.model.query_heads,), NO_SINK)} | tensors
