"""A Llama with latent attention as DeepSeek-V3 with no experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.weights import pairs_as_halves
from surgery.engines.stock_forms import DEEPSEEK
from surgery.engines.vllm import LATENT_HEAD_DIM, Vllm
from surgery.errors import SurgeryError
from surgery.exporting.gguf_file import Metadata, encoded
from surgery.exporting.targets.base import ExportTarget, Tensors
from surgery.modeling.latent_shape import LatentShape


class DeepSeek(ExportTarget):
    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        experts = "expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"
        dense = {
            key: value for key, value in metadata.items() if key.removeprefix("deepseek2.") not in experts
        }
        # llama.cpp needs this key, and with 0 reads queries that are not compressed.
        return dense | {"deepseek2.attention.q_lora_rank": encoded(0)}

    @property
    def _head_dim(self) -> int:
        """With vLLM's latent, a head is padded with zeros to the size that its kernels take."""
        shape = _shape(self.model)
        return (
            max(shape.head_dim, LATENT_HEAD_DIM)
            if (shape.latent_dim, shape.rope_dim) == Vllm.latent
            else shape.head_dim
        )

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
        if take("rope_frequencies").round().tolist() != list(
            range(0, spacing * shape.rope_dim // 2, spacing)
        ):
            raise SurgeryError(
                f"{DEEPSEEK} spaces its frequencies evenly, and this fit did not. Convert again."
            )
        interleaved = pairs_as_halves(shape.rope_dim).argsort()
        # The stock model divides its logits by the root of the whole query's size.
        query = by_head("q_proj") * ((self._head_dim + shape.rope_dim) / shape.head_dim) ** 0.5
        query = torch.cat([padded(query[:, shape.rope_dim :]), query[:, interleaved]], dim=1)
        up = torch.cat([padded(by_head("k_up_proj")), padded(by_head("v_up_proj"))], dim=1)
        new = {
            "q_proj": query.flatten(0, 1),
            "kv_a_proj_with_mqa": torch.cat(
                [take("latent_proj.weight"), take("rope_proj.weight")[interleaved]]
            ),
            "kv_a_layernorm": take("latent_gain"),
            "kv_b_proj": up.flatten(0, 1),
            "o_proj": padded(take("o_proj.weight").T.unflatten(0, (shape.query_heads, -1))).flatten(0, 1).T,
        }
        return tensors | {f"self_attn.{module}.weight": weight for module, weight in new.items()}


def _shape(model: Architecture) -> LatentShape:
    return next(iter(model.layers_of(LatentShape).values()))
