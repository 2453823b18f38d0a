"""Windowed models as stock architectures: Granite for sink logits, and others for plain windows."""

import re
from typing import Any

import torch

from surgery.architecture.model import Architecture
from surgery.engines.stock_forms import GRANITE, effective_windows
from surgery.exporting.gguf_file import Metadata, encoded
from surgery.exporting.targets.base import ExportTarget, Tensors, fill_biases
from surgery.modeling.softmax_shape import SINK_LOGITS

NO_SINK = -1e4  # a logit that takes no attention


class Windowed(ExportTarget):
    def config(self) -> dict[str, Any]:
        windows = effective_windows(self.model)
        return self.kept_as_in_llama("rms_norm_eps", "num_key_value_heads") | {
            "head_dim": self.model.head_dim,
            "sliding_window": max(filter(None, windows)),
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        }


class Qwen2Windows(Windowed):
    def config(self) -> dict[str, Any]:
        return super().config() | {"use_sliding_window": True, "max_window_layers": self.model.layers}


class Mellum(Windowed):
    """Qwen3 under another name, since vLLM's own Qwen3 ignores `layer_types` in silence."""

    @classmethod
    def for_converter(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = {"rope_parameters": config["rope_parameters"]["full_attention"]}
        as_qwen3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True}
        return config | rope | as_qwen3

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        """Its Qwen3 has no windows. Its Step 3.5 has the same tensors, and halves a full layer's RoPE."""
        windows = effective_windows(model)
        renamed = {re.sub(r"^qwen3\.", "step35.", key): value for key, value in metadata.items()}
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


class Granite(Windowed):
    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        # The converter takes a Granite's head size to be hidden / heads.
        keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return metadata | {f"{GRANITE}.{key}": encoded(model.head_dim) for key in keys}

    def config(self) -> dict[str, Any]:
        biases = {"attention_bias": True, "mlp_bias": bool(self.model.config.get("mlp_bias"))}
        ones = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
        return super().config() | biases | ones | {"attention_multiplier": self.model.head_dim**-0.5}

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        fill_biases(tensors, *(f"self_attn.{part}_proj" for part in "qkvo"))
        return {f"self_attn.{SINK_LOGITS}": torch.full((self.model.query_heads,), NO_SINK)} | tensors
