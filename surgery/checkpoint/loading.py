"""Load a whole model or its tokenizer. Our formats load from this package: no checkpoint's code ever runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from surgery.architecture import Architecture
from surgery.checkpoint.reader import STALE_BUFFERS, TensorReader
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError, first_line
from surgery.modeling import modeling_surgery
from surgery.runtime import Runtime


def model_class(architecture: Architecture) -> Any:
    return getattr(modeling_surgery if architecture.bundled else transformers, architecture.class_name)


def model_config(architecture: Architecture) -> PreTrainedConfig:
    return model_class(architecture).config_class.from_dict(dict(architecture.config))


def count_parameters(architecture: Architecture) -> tuple[int, int]:
    """Those in the blocks, and the rest, from the config alone."""
    with torch.device("meta"):
        model = model_class(architecture)(model_config(architecture))
    in_blocks = sum(p.numel() for p in getattr(model.base_model, architecture.family.blocks).parameters())
    return in_blocks, model.num_parameters() - in_blocks


def load_model(source: Source, runtime: Runtime) -> PreTrainedModel:
    TensorReader(source)  # downloads the weights, and explains a damaged checkpoint
    with _quiet_transformers():
        model, report = model_class(source.architecture).from_pretrained(
            source.folder,
            dtype=runtime.dtype,
            device_map=runtime.device,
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
    vocabularies = {"tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"}
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not vocabularies & {path.name for path in source.side_files()}:
        raise SurgeryError(
            f"{source.name} has no tokenizer. Copy the original model's tokenizer files into it."
        )
    try:
        with _quiet_transformers():
            config = model_config(source.architecture)
            return AutoTokenizer.from_pretrained(source.folder, config=config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SurgeryError(f"The tokenizer of {source.name} does not load: {first_line(error)}") from error


def same_vocabulary(first: Source, second: Source) -> bool:
    sizes = {source.architecture.setting("vocab_size") for source in (first, second)}
    return len(sizes) == 1 and load_tokenizer(first).get_vocab() == load_tokenizer(second).get_vocab()


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its load report would repeat ours, at length."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
