"""GPT-NeoX as Phi, which has one LayerNorm where GPT-NeoX has two of the same input."""

from typing import Any

import torch

from surgery.exporting.targets.base import ExportTarget, Tensors, fill_biases, renamed

READERS = {
    "input_layernorm": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    "post_attention_layernorm": ("mlp.dense_h_to_4h",),
}


class Phi(ExportTarget):
    def config(self) -> dict[str, Any]:
        return self.kept_as_in_llama("layer_norm_eps") | {
            "num_key_value_heads": self.model.largest_shape.cached_heads,
            "partial_rotary_factor": self.source_config.rope_parameters["partial_rotary_factor"],
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        names = {
            "gpt_neox.embed_in": "model.embed_tokens",
            "gpt_neox.final_layer_norm": "model.final_layernorm",
            "embed_out": "lm_head",
        }
        return renamed(tensors, names) | {"lm_head.bias": torch.zeros(self.source_config.vocab_size)}

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        fill_biases(tensors, *READERS["input_layernorm"], "attention.o_proj")
        for norm, readers in READERS.items():
            gain, shift = tensors.pop(f"{norm}.weight"), tensors.pop(f"{norm}.bias")
            for reader in readers:
                tensors[f"{reader}.bias"] += tensors[f"{reader}.weight"] @ shift
                tensors[f"{reader}.weight"] *= gain
        tensors["input_layernorm.weight"] = torch.ones(self.model.hidden)
        fill_biases(tensors, "input_layernorm")
        names = {
            "attention.o_proj": "self_attn.dense",
            "attention": "self_attn",
            "mlp.dense_h_to_4h": "mlp.fc1",
            "mlp.dense_4h_to_h": "mlp.fc2",
        }
        return renamed(tensors, names)
