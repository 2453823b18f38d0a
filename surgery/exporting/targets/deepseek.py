"""A Llama with latent attention as DeepSeek-V3 with no experts."""

from typing import Any

import torch
from torch import Tensor

from surgery.checkpoint.qkv_layout import pairs_as_halves
from surgery.exporting.targets.rewriting import Rewriter, Tensors


class AsDeepSeek(Rewriter):
    architecture = "DeepseekV3ForCausalLM"

    def config(self) -> dict[str, Any]:
        shape = self.model.latent
        assert shape is not None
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
        shape = self.model.latent
        assert shape is not None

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
