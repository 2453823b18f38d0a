"""The head of a loaded model, or of a checkpoint."""

from dataclasses import replace
from typing import Any

from accelerate.utils import align_module_device
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.checkpoint.reader import TensorReader
from surgery.inference.head import Head


def head_of(model: Any, architecture: Architecture) -> Head:
    module = model.get_output_embeddings()
    with align_module_device(module):  # it may be offloaded
        head = _head(module.weight, module.bias, architecture)
    scaled = architecture.family.encoder_decoder and model.config.scale_decoder_outputs
    return replace(head, scale=architecture.hidden**-0.5) if scaled else head


def read_head(reader: TensorReader) -> Head:
    family = reader.architecture.family
    bias = reader.read(f"{family.head}.bias") if family.head_bias else None
    return _head(reader.read(reader.head_weight), bias, reader.architecture)


def _head(weight: Tensor, bias: Tensor | None, architecture: Architecture) -> Head:
    scale, cap = map(architecture.feature, ("logit_scale", "final_logit_softcapping"))
    return Head(weight, bias, (scale or 1.0) / (architecture.feature("logits_scaling") or 1.0), cap)
