"""A Llama with latent attention as DeepSeek-V3 with no experts."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.checkpoint.qkv_layout import pairs_as_halves
from surgery.errors import SurgeryError
from surgery.exporting.gguf_file import Metadata, encoded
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
        if shape.rope_dim > model.head_dim:
            yield f"{DEEPSEEK} uses each frequency once. Use a --rope-dim of {model.head_dim} or less."
        if (scaling := rope_scaling(model)) not in SCALINGS_BY_FREQUENCY:
            yield f"{DEEPSEEK} cannot repeat {scaling} RoPE scaling on a narrower key. Use --groups."

    @staticmethod
    def engine_obstacles(model: Architecture, engine: Engine, layers_known: bool) -> Iterator[str]:
        shape = _shape(model)
        if rope_scaling(model) != "default":
            yield (
                "It takes any RoPE scaling in an MLA model for DeepSeek's own. Use --window-layers or "
                "--groups."
            )
        if engine == "vllm" and not VLLM_LATENT[1] <= shape.head_dim <= VLLM_LATENT[2]:
            yield "Its MLA kernels need heads of size {1} to {2}. Use --groups.".format(*VLLM_LATENT)
        if engine == "vllm" and (shape.latent_dim, shape.rope_dim) != VLLM_LATENT[:2]:
            yield "Its MLA kernels need --latent-dim {} --rope-dim {}.".format(*VLLM_LATENT)

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        # llama.cpp needs this key, and with 0 reads queries that are not compressed.
        experts = {
            "deepseek2.expert_count",
            "deepseek2.expert_used_count",
            "deepseek2.expert_group_count",
            "deepseek2.expert_group_used_count",
        }
        return {key: value for key, value in metadata.items() if key not in experts} | {
            "deepseek2.attention.q_lora_rank": encoded(0)
        }

    @property
    def _head_dim(self) -> int:
        """With vLLM's latent, a head is padded with zeros to the size that its kernels take.

        The cache is the same.
        """
        shape = _shape(self.model)
        return max(shape.head_dim, VLLM_LATENT[2] * ((shape.latent_dim, shape.rope_dim) == VLLM_LATENT[:2]))

    def config(self) -> dict[str, Any]:
        shape = _shape(self.model)
        config = self.kept_as_in_llama("rms_norm_eps")
        # The key has every n-th of the source's frequencies, from the fastest. This base gives the same.
        config["rope_parameters"]["rope_theta"] **= 1 - shape.head_dim % shape.rope_dim / shape.head_dim
        return config | {
            "tie_word_embeddings": False,
            "num_key_value_heads": shape.query_heads,
            "kv_lora_rank": shape.latent_dim,
            "q_lora_rank": None,
            "qk_rope_head_dim": shape.rope_dim,
            "qk_nope_head_dim": self._head_dim,
            "v_head_dim": self._head_dim,
            "rope_interleave": True,  # vLLM reads no other order
            "first_k_dense_replace": self.model.layers,
            "num_nextn_predict_layers": 0,
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        return self.with_own_head(tensors)

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        shape = _shape(self.model)

        def take(name: str) -> Tensor:
            return tensors.pop(f"self_attn.{name}")

        def by_head(module: str) -> Tensor:
            return take(f"{module}.weight").unflatten(0, (shape.query_heads, -1))

        def padded(heads: Tensor) -> Tensor:
            return F.pad(heads, (0, 0, 0, self._head_dim - shape.head_dim))

        spacing = shape.head_dim // shape.rope_dim
        if take("rope_frequencies").tolist() != list(range(0, spacing * shape.rope_dim // 2, spacing)):
            raise SurgeryError(
                f"{DEEPSEEK} spaces its frequencies evenly, and this fit did not. Convert again."
            )
        interleaved = pairs_as_halves(shape.rope_dim).argsort()
        # The stock model divides its logits by the root of the whole query's size.
        query = by_head("q_proj") * ((self._head_dim + shape.rope_dim) / shape.head_dim) ** 0.5
        new = {
            "q_proj": torch.cat([padded(query[:, shape.rope_dim :]), query[:, interleaved]], dim=1).flatten(
                0, 1
            ),
            "kv_a_proj_with_mqa": torch.cat(
                [take("latent_proj.weight"), take("rope_proj.weight")[interleaved]]
            ),
            "kv_a_layernorm": take("latent_gain"),
            "kv_b_proj": torch.cat(
                [padded(by_head("k_up_proj")), padded(by_head("v_up_proj"))], dim=1
            ).flatten(0, 1),
            "o_proj": padded(take("o_proj.weight").T.unflatten(0, (shape.query_heads, -1))).flatten(0, 1).T,
        }
        return tensors | {f"self_attn.{module}.weight": weight for module, weight in new.items()}


def _shape(model: Architecture) -> LatentShape:
    shape = latent_shape(model)
    assert shape is not None
    return shape
