"""A Llama or its kin with gated-delta layers as Qwen3.5. docs/methods/exports.md gives the reasoning."""

import math
from typing import Any

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.engines.stock_forms import softmax_interval
from surgery.exporting.gguf_file import Metadata, encoded
from surgery.exporting.targets.base import ExportTarget, Tensors, fill_biases
from surgery.modeling.linear_shape import CONVOLUTION_WIDTH, EPSILON, LinearShape

# Of the shrink that makes a Q/K norm linear, this much is in the norm before it. More would not fit in
# bfloat16 as a gain less one, and less would push the weights below what float16 and Q8_0 can hold.
INPUT_SHRINK = 2**-8
# How far from linear a Q/K norm may be, on a head whose mean square is HEADROOM times that on white inputs.
NONLINEARITY, HEADROOM = 1e-3, 4


class Qwen(ExportTarget):
    converter_flags = ("--no-mtp",)  # or it expects a layer that predicts further tokens

    @classmethod
    def corrected_gguf(cls, model: Architecture, metadata: Metadata) -> Metadata:
        # The converter looks for the rotary share where transformers no longer puts it, and takes 1/4.
        return metadata | {"qwen35.rope.dimension_count": encoded(model.head_dim)}

    @property
    def _stream_scale(self) -> float:
        """Qwen3.5 has one epsilon for all norms. Scaling the stream by this makes it act as the source's."""
        return math.sqrt(EPSILON / self.source_config.rms_norm_eps)

    def config(self) -> dict[str, Any]:
        model, linear, pairs = self.model, self.model.layers_of(LinearShape), self.model.head_dim // 2
        shape = next(iter(linear.values()))
        config = self.kept_as_in_llama()
        sections = [len(range(axis, pairs, 3)) for axis in range(3)]  # text has one position on all three
        config["rope_parameters"] |= {
            "partial_rotary_factor": 1.0,
            "mrope_section": sections,
            "mrope_interleaved": True,
        }
        if interval := softmax_interval(model):
            config["full_attention_interval"] = interval  # llama.cpp reads this, and not the list
        return config | {
            "layer_types": [
                "linear_attention" if layer in linear else "full_attention" for layer in range(model.layers)
            ],
            "num_key_value_heads": model.largest_shape.cached_heads,
            "head_dim": model.head_dim,
            "partial_rotary_factor": 1.0,
            "attention_bias": bool(model.biases),
            "qkv_bias": bool(model.biases),  # vLLM's name for it
            "rms_norm_eps": EPSILON,
            "linear_conv_kernel_dim": CONVOLUTION_WIDTH,
            "linear_num_key_heads": max(shape.query_heads, shape.key_heads),
            "linear_num_value_heads": shape.states,
            "linear_key_head_dim": shape.key_dim,
            "linear_value_head_dim": shape.value_dim,
            "mamba_ssm_dtype": "float32",  # or vLLM would keep the state in 16 bits
        }

    def outside_blocks(self, tensors: Tensors) -> Tensors:
        tensors["model.embed_tokens.weight"] *= self._stream_scale
        tensors["model.norm.weight"] /= self._stream_scale if self.tied else 1
        tensors["model.norm.weight"] -= 1
        return tensors

    def block(self, tensors: Tensors, layer: int) -> Tensors:
        for writer in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
            tensors[writer] *= self._stream_scale
        _store_gain(tensors, "post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"])
        if shape := self.model.layers_of(LinearShape).get(layer):
            _store_gain(tensors, "input_layernorm", [f"self_attn.{part}_proj" for part in "qkvzab"])
            return _linear_layer(tensors, shape)
        if self.model.head_norms:
            _store_gain(tensors, "input_layernorm", [f"self_attn.{part}_proj" for part in "qkv"])
            for part in "qk":
                tensors[f"self_attn.{part}_proj.weight"] *= self._stream_scale
                tensors[f"self_attn.{part}_norm.weight"] -= 1
        else:
            _add_linear_norms(tensors, self.model.head_dim)
        if self.model.biases:
            fill_biases(tensors, "self_attn.o_proj")
        # A gate of zeros passes half.
        tensors["self_attn.o_proj.weight"] *= 2
        for name in tensors.keys() & {"self_attn.q_proj.weight", "self_attn.q_proj.bias"}:
            heads = tensors[name].unflatten(0, (self.model.query_heads, -1))
            tensors[name] = torch.cat([heads, torch.zeros_like(heads)], dim=1).flatten(0, 1)
        return tensors


def _store_gain(tensors: Tensors, norm: str, readers: list[str]) -> None:
    """Gains are stored less one, which would lose small ones. So their powers of two move to the readers."""
    mantissa, exponent = tensors[f"{norm}.weight"].frexp()
    tensors[f"{norm}.weight"] = 2 * mantissa.abs() - 1
    for reader in readers:
        tensors[f"{reader}.weight"] *= mantissa.sign().ldexp(exponent - 1)


def _add_linear_norms(tensors: Tensors, head_dim: int) -> None:
    """Make the Q/K norms linear: shrink Q and K until epsilon dominates, and restore them by the gain."""
    gain = tensors["input_layernorm.weight"]
    tensors["input_layernorm.weight"] = torch.full_like(gain, INPUT_SHRINK - 1)
    for part in "qk":
        weight = tensors[f"self_attn.{part}_proj.weight"]
        bias = tensors.get(f"self_attn.{part}_proj.bias", torch.zeros(1))
        squares = (weight * gain).square().sum(dim=1) + bias.square()
        largest = HEADROOM * squares.view(-1, head_dim).mean(dim=1).max().item()
        stored = 2.0 ** math.ceil(math.log2(1 + largest / (2 * NONLINEARITY)) / 2)  # exact in any dtype
        tensors[f"self_attn.{part}_norm.weight"] = torch.full((head_dim,), stored)
        for each in (weight, bias):
            each *= math.sqrt(EPSILON) / (1 + stored)
    for part in "qkv":
        tensors[f"self_attn.{part}_proj.weight"] *= gain / INPUT_SHRINK


def _linear_layer(tensors: Tensors, shape: LinearShape) -> Tensors:
    def take(name: str) -> Tensor:
        return tensors.pop(f"self_attn.{name}")

    def joined(suffix: str) -> Tensor:
        """Q, K and V, with heads repeated to match the stock layer's two head counts."""
        keys = max(shape.query_heads, shape.key_heads)
        counts = (shape.query_heads, keys), (shape.key_heads, keys), (shape.value_heads, shape.states)
        return torch.cat(
            [
                take(part + suffix).unflatten(0, (has, -1)).repeat_interleave(needs // has, 0).flatten(0, 1)
                for part, (has, needs) in zip("qkv", counts, strict=True)
            ]
        )

    new = {
        "in_proj_qkv.weight": joined("_proj.weight"),
        "conv1d.weight": joined("_taps")[:, None],
        **{f"in_proj_{part}.weight": take(f"{part}_proj.weight") for part in "zab"},
        **{name: take(name) for name in ("A_log", "dt_bias")},
        "norm.weight": take("norm_gain"),
        "out_proj.weight": take("o_proj.weight"),
    }
    return tensors | {f"linear_attn.{name}": tensor for name, tensor in new.items()}
