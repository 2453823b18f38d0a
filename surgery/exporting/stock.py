"""Write a bundled checkpoint as a stock one, a block at a time."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from surgery.checkpoint.files import CONFIG, TOKENIZER_CONFIG
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.side_files import copy_side_files
from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.checkpoint.writer import ShardWriter, rounded
from surgery.common.json_yaml import read_json, write_json
from surgery.common.progress import track
from surgery.common.runtime import Runtime, memory_advice
from surgery.exporting.check import compare
from surgery.exporting.targets.base import Tensors
from surgery.exporting.targets.registry import TARGETS
from surgery.results.export import Gap


def _state_special_tokens(source: Source, path: Path) -> None:
    """GPT-2 leaves them to its tokenizer's class, and the new model_type may choose another."""
    stated, special = read_json(path) if path.exists() else {}, load_tokenizer(source).special_tokens_map
    if special.keys() - stated.keys():
        write_json(path, special | stated)


def _keys_of_transformers_4(config: dict[str, Any]) -> dict[str, Any]:
    """It ignores `rope_parameters`, and would take RoPE to be unscaled, with a theta of 10,000."""
    keys, rope = {"torch_dtype": config["dtype"]}, dict(config.get("rope_parameters", {}))
    if "rope_theta" not in rope:  # no RoPE, or an architecture that it lacks
        return keys
    keys["rope_theta"] = rope.pop("rope_theta")
    return keys | ({"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {})


def write_stock(source: Source, model_type: str, folder: Path, runtime: Runtime) -> list[Gap]:
    reader, model = TensorReader(source), source.architecture
    # An embedding or a norm may have been saved in float32, beside blocks in 16 bits.
    largest = max(reader.names(0), key=lambda name: math.prod(reader.shape(name)))
    rewriter, dtype = TARGETS[model_type](reader), reader.read(largest).dtype

    def read(layer: int | None, prefix: str) -> Tensors:
        names = reader.names(layer)
        return {name.removeprefix(prefix): reader.read(name).to(torch.float32, copy=True) for name in names}

    with ShardWriter(folder) as writer:

        def write(tensors: Tensors, prefix: str) -> None:
            for name, tensor in tensors.items():
                writer.add(prefix + name, rounded(prefix + name, tensor, dtype))

        write(rewriter.outside_blocks(read(None, "")), "")
        for layer in track(range(model.layers), f"Writing {model_type}"):
            write(
                rewriter.block(read(layer, model.block_prefix(layer)), layer), f"{rewriter.blocks}.{layer}."
            )
    copy_side_files(source, folder)
    _state_special_tokens(source, folder / TOKENIZER_CONFIG)
    identity = {"model_type": model_type, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]}
    config = identity | rewriter.config() | {"dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / CONFIG, config | _keys_of_transformers_4(config))
    with memory_advice("The check loads the whole model in float32. Try --device cpu, or a larger machine."):
        return compare(source, folder, dtype, runtime)
