"""Load a whole model. Our formats load from this package: no checkpoint's code ever runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from surgery.checkpoint.configs import count_parameters, model_class, model_config, quiet_transformers
from surgery.checkpoint.files import ADAPTER, Checkpoint
from surgery.checkpoint.reader import STALE_BUFFERS, TensorReader, is_draft
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.errors import SurgeryError

MOST_OF_A_DEVICE = 0.85  # for weights


def placement(parameters: Callable[[], int], runtime: Runtime) -> Any:
    """The device, or "auto" for accelerate to spread a model that outgrows it: over GPUs, then the CPU."""
    if runtime.device.type != "cuda":
        return runtime.device
    torch.cuda.empty_cache()  # what an earlier model left would count as taken
    outgrows = parameters() * runtime.dtype.itemsize > MOST_OF_A_DEVICE * runtime.free_memory()
    return "auto" if outgrows else runtime.device


def load_model(source: Source, runtime: Runtime, spread: bool = False) -> PreTrainedModel:
    model, config = source.architecture, model_config(source.architecture)
    if quantisation := source.config.get("quantization_config"):  # which only `eval` takes
        source.weight_files()
        config.quantization_config = quantisation
    else:
        TensorReader(source)  # downloads the weights, and explains a damaged checkpoint
    return load_checked(
        model_class(model),
        source,
        config=config,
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
