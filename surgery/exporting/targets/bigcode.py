"""GPT-2 or OPT with MQA as GPT-BigCode, the one stock model with learned positions and shared heads."""

from typing import Any

import torch

from surgery.exporting.targets.base import ExportTarget, Tensors, fill_biases, renamed

OPT_NAMES = {
    "model.decoder.embed_tokens": "transformer.wte",
    "model.decoder.embed_positions": "transformer.wpe",
    "model.decoder.final_layer_norm": "transformer.ln_f",
    "self_attn_layer_norm": "ln_1",
    "final_layer_norm": "ln_2",
    "self_attn": "attn",
    "fc1": "mlp.c_fc",
    "fc2": "mlp.c_proj",
}


class BigCode(ExportTarget):
    blocks = "transformer.h"

    def config(self) -> dict[str, Any]:
        model = self.model
        return self.kept("activation_function") | {
            "n_embd": model.hidden,
            "n_head": model.query_heads,
            "n_layer": model.layers,
            "n_inner": model.mlp_width,
            "n_positions": model.positions,
            "multi_query": True,
            "layer_norm_epsilon": getattr(self.source_config, "layer_norm_epsilon", 1e-5),
            "scale_attn_weights": getattr(self.source_config, "scale_attn_weights", True),
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        tensors, table = renamed(tensors, OPT_NAMES), "transformer.wpe.weight"
        return tensors | {table: tensors[table][-self.model.positions :]}  # OPT's starts with two spare rows

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        tensors, qkv = renamed(tensors, OPT_NAMES), [f"attn.{part}_proj" for part in "qkv"]
        if self.model.family.packing.transposed:
            tensors |= {name: t.T for name, t in tensors.items() if name.startswith("mlp.") and t.ndim == 2}
        fill_biases(tensors, *qkv, "attn.o_proj", "mlp.c_fc", "mlp.c_proj")
        for kind in ("weight", "bias"):
            if getattr(self.source_config, "scale_attn_by_inverse_layer_idx", False):
                tensors[f"attn.q_proj.{kind}"] /= layer + 1
            tensors[f"attn.c_attn.{kind}"] = torch.cat([tensors.pop(f"{module}.{kind}") for module in qkv])
        return renamed(tensors, {"attn.o_proj": "attn.c_proj"})
