"""Load a whole model or its tokenizer. Our formats load from this package: no checkpoint's code ever runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from surgery.architecture.model import Architecture
from surgery.checkpoint.reader import STALE_BUFFERS, TensorReader
from surgery.checkpoint.source import ADAPTER, TOKENIZER_CONFIG, VOCABULARIES, Source
from surgery.checkpoint.trust import TRUSTED
from surgery.common.json_yaml import read_json
from surgery.common.runtime import Runtime
from surgery.errors import SurgeryError, first_line
from surgery.modeling import modeling_surgery

MOST_OF_A_DEVICE = 0.85  # for weights


def model_class(architecture: Architecture) -> Any:
    return getattr(modeling_surgery if architecture.bundled else transformers, architecture.class_name)


def model_config(architecture: Architecture) -> PreTrainedConfig:
    # These keys can name kernels on the Hub, which transformers would fetch and run.
    stated = {key: value for key, value in architecture.config.items() if "_implementation" not in key}
    stated["model_type"] = model_class(architecture).config_class.model_type
    try:
        config = model_class(architecture).config_class.from_dict(deepcopy(stated))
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


def placement(architecture: Architecture, runtime: Runtime) -> Any:
    """The device, or "auto" for accelerate to spread a model that outgrows it: over GPUs, then the CPU."""
    if runtime.device.type != "cuda":
        return runtime.device
    torch.cuda.empty_cache()  # what an earlier model left would count as taken
    weights = sum(count_parameters(architecture)) * runtime.dtype.itemsize
    return "auto" if weights > MOST_OF_A_DEVICE * runtime.free_memory() else runtime.device


def load_model(source: Source, runtime: Runtime, spread: bool = False) -> PreTrainedModel:
    TensorReader(source)  # downloads the weights, and explains a damaged checkpoint
    with _quiet_transformers(), _without_adapter(source) as folder:
        model, report = model_class(source.architecture).from_pretrained(
            folder,
            config=model_config(source.architecture),
            attn_implementation=source.architecture.attention_kernel,
            weights_only=True,
            dtype=runtime.dtype,
            device_map=placement(source.architecture, runtime) if spread else runtime.device,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    faults = {
        "lacks": report["missing_keys"],
        "has unexpected": [key for key in report["unexpected_keys"] if not STALE_BUFFERS.search(key)],
        "has wrongly shaped": [key for key, *_ in report["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if keys:
            raise SurgeryError(
                f"{source.name} {fault} weights: {', '.join(sorted(keys)[:3])}. "
                "Check that config.json belongs to these weights."
            )
    return model.eval().requires_grad_(False)


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not any(path.match(name) for path in source.side_files() for name in VOCABULARIES):
        raise SurgeryError(
            f"{source.name} has no tokenizer. Copy the original model's tokenizer files into it."
        )
    code, trusted = source.tokenizer_code(), TRUSTED.get()
    named = code and read_json(source.folder / TOKENIZER_CONFIG).get("tokenizer_class")
    # For a class that it does not know, transformers would put another in its place.
    if code and not trusted and not hasattr(transformers, str(named)):
        raise SurgeryError(
            f"The tokenizer of {source.name} has code of its own ({', '.join(code)}). "
            "Read it, and add --trust-remote-code to let it run."
        )
    config = model_config(source.architecture)
    try:
        with _quiet_transformers():
            return AutoTokenizer.from_pretrained(
                source.folder, config=config, trust_remote_code=trusted and bool(code)
            )
    except (OSError, ValueError, ImportError) as error:
        raise SurgeryError(f"The tokenizer of {source.name} does not load: {first_line(error)}") from error


def same_vocabulary(first: Source, second: Source) -> bool:
    """Their embeddings may still be padded to different sizes."""
    return bool(load_tokenizer(first).get_vocab() == load_tokenizer(second).get_vocab())


@contextmanager
def _without_adapter(source: Source) -> Iterator[Path]:
    """Hide a LoRA adapter beside the weights, which transformers would apply."""
    if not source.has_adapter:
        yield source.folder
        return
    with TemporaryDirectory() as view:
        for path in source.folder.iterdir():
            if path.name != ADAPTER:
                Path(view, path.name).symlink_to(path)
        yield Path(view)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its load report would repeat our own errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
