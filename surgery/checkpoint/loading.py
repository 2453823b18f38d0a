"""Load a whole model or its tokenizer. Our formats load from this package: no checkpoint's code ever runs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from surgery.architecture.model import Architecture
from surgery.checkpoint.reader import STALE_BUFFERS, TensorReader, is_draft
from surgery.checkpoint.source import ADAPTER, TOKENIZER_CONFIG, VOCABULARIES, Checkpoint, Source
from surgery.checkpoint.trust import TRUSTED
from surgery.common.json_yaml import read_json
from surgery.common.runtime import Runtime
from surgery.errors import SurgeryError, first_line
from surgery.modeling import modeling_surgery

MOST_OF_A_DEVICE = 0.85  # for weights


def model_class(architecture: Architecture) -> Any:
    return getattr(modeling_surgery if architecture.bundled else transformers, architecture.class_name)


def model_config(architecture: Architecture) -> PreTrainedConfig:
    stated = _without_kernels(architecture.config)
    if architecture.bundled:
        stated.pop("per_layer_config", None)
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


def placement(parameters: Callable[[], int], runtime: Runtime) -> Any:
    """The device, or "auto" for accelerate to spread a model that outgrows it: over GPUs, then the CPU."""
    if runtime.device.type != "cuda":
        return runtime.device
    torch.cuda.empty_cache()  # what an earlier model left would count as taken
    outgrows = parameters() * runtime.dtype.itemsize > MOST_OF_A_DEVICE * runtime.free_memory()
    return "auto" if outgrows else runtime.device


def load_model(source: Source, runtime: Runtime, spread: bool = False) -> PreTrainedModel:
    TensorReader(source)  # downloads the weights, and explains a damaged checkpoint
    model = source.architecture
    return load_checked(
        model_class(model),
        source,
        config=model_config(model),
        attn_implementation=model.attention_kernel,
        dtype=runtime.dtype,
        device_map=placement(lambda: sum(count_parameters(model)), runtime) if spread else runtime.device,
    )


def load_checked(loader: Any, source: Checkpoint, **options: Any) -> PreTrainedModel:
    """transformers would leave missing weights random."""
    with quiet_transformers(), _without_adapter(source) as folder:
        model, report = loader.from_pretrained(
            folder,
            weights_only=True,
            use_kernels=False,  # on CUDA it would fetch kernels from the Hub, and run them
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )

    def is_ignored(key: str) -> bool:
        return bool(STALE_BUFFERS.search(key)) or (
            isinstance(source, Source) and is_draft(key, source.architecture)
        )

    faults = {
        "lacks": report["missing_keys"],
        "has unexpected": [key for key in report["unexpected_keys"] if not is_ignored(key)],
        "has wrongly shaped": [key for key, *_ in report["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if keys:
            raise SurgeryError(
                f"{source.name} {fault} weights: {', '.join(sorted(keys)[:3])}. "
                "Check that config.json belongs to these weights."
            )
    return model.eval().requires_grad_(False)


def any_config(source: Checkpoint) -> PreTrainedConfig:
    """Of a model of any family. Its own code runs only if transformers has none for it, and it is trusted."""
    if isinstance(source, Source):
        return model_config(source.architecture)
    # transformers writes an infinity as {"__float__": "Infinity"}.
    stated = json.loads(
        json.dumps(source.config),
        object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part,
    )
    stated = _without_kernels(stated)
    model_type = str(stated.pop("model_type", None))
    if (own_code := model_type not in transformers.CONFIG_MAPPING) and "auto_map" not in stated:
        raise SurgeryError(
            f"{source.name} has model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know. Upgrade transformers."
        )
    if own_code and not TRUSTED.get():
        raise SurgeryError(
            f"{source.name} has modelling code of its own. Read it, and add --trust-remote-code to "
            "let it run."
        )
    try:
        if own_code:
            source.fetch_code()
            return AutoConfig.from_pretrained(source.folder, trust_remote_code=True)
        return transformers.CONFIG_MAPPING[model_type].from_dict(stated)
    except Exception as error:  # each of its validators has an error of its own
        raise SurgeryError(
            f"transformers refuses the config.json of {source.name}: {first_line(error)}"
        ) from error


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """These keys can name kernels on the Hub, which transformers would fetch and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if "_implementation" not in key
    }


def load_tokenizer(source: Checkpoint) -> PreTrainedTokenizerBase:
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
    config = any_config(source)
    try:
        with quiet_transformers():
            return AutoTokenizer.from_pretrained(
                source.folder, config=config, trust_remote_code=trusted and bool(code)
            )
    except (OSError, ValueError, ImportError) as error:
        raise SurgeryError(f"The tokenizer of {source.name} does not load: {first_line(error)}") from error


def same_vocabulary(first: Checkpoint, second: Checkpoint) -> bool:
    """Their embeddings may still be padded to different sizes."""
    return bool(load_tokenizer(first).get_vocab() == load_tokenizer(second).get_vocab())


@contextmanager
def _without_adapter(source: Checkpoint) -> Iterator[Path]:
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
def quiet_transformers() -> Iterator[None]:
    """Its load report would repeat our own errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
