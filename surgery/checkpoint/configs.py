"""The transformers class and config of an architecture, and its size."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling import modeling_surgery


def model_class(architecture: Architecture) -> Any:
    return getattr(modeling_surgery if architecture.bundled else transformers, architecture.class_name)


def model_config(architecture: Architecture) -> PreTrainedConfig:
    stated = without_kernels(architecture.config)
    if architecture.bundled and "per_layer_config" in stated:
        stated["layers_for_vllm"] = stated.pop("per_layer_config")
    stated["model_type"] = model_class(architecture).config_class.model_type
    try:
        config = model_class(architecture).config_class.from_dict(stated)
    except Exception as error:  # each of its validators has an error of its own
        reason = " ".join(str(error).split())[:300]
        raise SurgeryError(
            f"transformers refuses the config.json of {architecture.name}: {reason}"
        ) from error
    config._attn_implementation = architecture.attention_kernel
    return config


def blocks_of(model: PreTrainedModel, architecture: Architecture) -> list[Any]:
    return [block for stack in architecture.stacks for block in model.get_submodule(stack.rstrip("."))]


def count_parameters(architecture: Architecture) -> tuple[int, int]:
    """Those in the blocks, and the rest, from the config alone."""
    with torch.device("meta"):
        model = model_class(architecture)(model_config(architecture))
    in_blocks = sum(p.numel() for block in blocks_of(model, architecture) for p in block.parameters())
    return in_blocks, model.num_parameters() - in_blocks


def without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """These keys can name kernels on the Hub, which transformers would fetch and run."""
    return {
        key: without_kernels(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if "_implementation" not in key
    }


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its load report would repeat our own errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
