"""A Llama with latent attention as DeepSeek-V3 with no experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.checkpoint.qkv_layout import pairs_as_halves
from surgery.exporting.targets.base import ExportTarget, Tensors, rope_scaling, unlike_llama
from surgery.modeling.latent_shape import LatentShape
from surgery.settings.choices import Engine
from surgery.transforms.latent import VLLM_LATENT, latent_shape

DEEPSEEK = "deepseek_v3"
# Scalings that depend on a frequency alone, and so hold for any subset of them.
SCALINGS_BY_FREQUENCY = "default", "linear", "llama3"


class DeepSeek(ExportTarget):
    model_type = DEEPSEEK
    architecture = "DeepseekV3ForCausalLM"

    @classmethod
    def suits(cls, model: Architecture) -> bool:
        return latent_shape(model) is not None

    @classmethod
    def obstacles(cls, model: Architecture) -> Iterator[str]:
        shape = _shape(model)
        yield from unlike_llama(model, DEEPSEEK, "MLA", ("Llama", "Mistral", "Ministral"))
        if not shape.normed:
            yield f"{DEEPSEEK} always normalises its latent. Convert with --latent-norm."
        if model.head_dim % shape.rope_dim:
            yield f"{DEEPSEEK} spaces its frequencies evenly. Use a --rope-dim that divides {model.head_dim}."
        if (scaling := rope_scaling(model)) not in SCALINGS_BY_FREQUENCY:
            yield f"{DEEPSEEK} cannot repeat {scaling} RoPE scaling on a narrower key. Use --groups."

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        shape = _shape(model)
        if engine == "llama.cpp":
            yield "It needs MLA's queries compressed too. Use --groups or --linear-layers."
        if shape.head_dim != VLLM_LATENT[2]:
            yield f"Its MLA kernels need heads of size {VLLM_LATENT[2]}, not {shape.head_dim}. Use --groups."
        if rope_scaling(model) != "default":
            yield "It reads any RoPE scaling in an MLA model as DeepSeek's own. Use --groups."
        if (shape.latent_dim, shape.rope_dim) != VLLM_LATENT[:2]:
            yield "Its MLA kernels need --latent-dim {} --rope-dim {}.".format(*VLLM_LATENT)

    def config(self) -> dict[str, Any]:
        shape = _shape(self.model)
        return self.kept_as_in_llama("rms_norm_eps") | {
            "num_key_value_heads": shape.query_heads,
            "kv_lora_rank": shape.latent_dim,
            "q_lora_rank": None,
            "qk_rope_head_dim": shape.rope_dim,
            "qk_nope_head_dim": shape.head_dim,
            "v_head_dim": shape.head_dim,
            "rope_interleave": True,  # vLLM reads no other order
            "first_k_dense_replace": self.model.layers,
            "num_nextn_predict_layers": 0,
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        return tensors

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        shape = _shape(self.model)

        def take(name: str) -> Tensor:
            return tensors.pop(f"self_attn.{name}")

        def by_head(module: str) -> Tensor:
            return take(f"{module}.weight").unflatten(0, (shape.query_heads, -1))

        take("rope_frequencies")  # evenly spaced, as the stock model's
        interleaved = pairs_as_halves(shape.rope_dim).argsort()
        # The stock model divides its logits by the root of the whole query's size.
        query = by_head("q_proj") * (1 + shape.rope_dim / shape.head_dim) ** 0.5
        new = {
            "q_proj": torch.cat([query[:, shape.rope_dim :], query[:, interleaved]], dim=1).flatten(0, 1),
            "kv_a_proj_with_mqa": torch.cat(
                [take("latent_proj.weight"), take("rope_proj.weight")[interleaved]]
            ),
            "kv_a_layernorm": take("latent_gain"),
            "kv_b_proj": torch.cat([by_head("k_up_proj"), by_head("v_up_proj")], dim=1).flatten(0, 1),
        }
        return tensors | {f"self_attn.{module}.weight": weight for module, weight in new.items()}


def _shape(model: Architecture) -> LatentShape:
    shape = latent_shape(model)
    assert shape is not None
    return shape
