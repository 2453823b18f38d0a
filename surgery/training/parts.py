"""Which weights train, which part of the model each belongs to, and what they amount to in a checkpoint."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.architecture.model import Architecture
from surgery.checkpoint.experts import one_by_one
from surgery.checkpoint.reader import TensorReader
from surgery.modeling.layer_shape import Part, TensorSpec
from surgery.settings.uptrain import UptrainSettings

LORA_DOWN, LORA_UP = ".lora_A.default.weight", ".lora_B.default.weight"


def choose_trained(model: PreTrainedModel, architecture: Architecture, settings: UptrainSettings) -> None:
    """Expects a frozen model."""
    if settings.train == "lora":
        _add_adapters(model, architecture, settings)
        return
    attention = tuple(map(architecture.attention_prefix, range(architecture.layers)))
    text = (architecture.family.base, "lm_head") if architecture.family.wrapper else ""  # and no tower
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(text if settings.train == "all" else attention))


def spec_of(name: str, architecture: Architecture) -> TensorSpec | None:
    """Of a trained tensor, or of the weight that it adapts. None outside attention."""
    return architecture.all_attention_tensors.get(adapted_weight(name))


def part_of(name: str, architecture: Architecture) -> Part:
    spec = spec_of(name, architecture)
    return spec.part if spec and spec.part else "rest"


def projections(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Every weight matrix in attention, by its module's name, with its stored size."""
    return {
        name.removesuffix(".weight"): spec.size
        for name, spec in architecture.all_attention_tensors.items()
        if name.endswith(".weight") and len(spec.size) == 2 and not name.endswith("_norm.weight")
    }


def adapted_weight(name: str) -> str:
    """The checkpoint's weight that a trained tensor is, or adapts, or is the bias of."""
    for suffix in (LORA_DOWN, LORA_UP, ".bias"):
        if name.endswith(suffix):
            return name.removesuffix(suffix) + ".weight"
    return name


def as_stored(name: str, tensor: Tensor, reader: TensorReader) -> list[tuple[str, Tensor]]:
    """transformers renames some families' heads, and stacks experts, as it loads them."""
    family = reader.architecture.family
    if name.startswith("lm_head."):
        name = family.head + name.removeprefix("lm_head")
    if family.experts and name not in reader:
        return list(one_by_one(name, tensor, family.experts))
    return [(name, tensor)]


def checkpoint_tensors(
    trained: Iterable[tuple[str, Tensor]], tied_names: dict[str, list[str]], reader: TensorReader
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, with adapters merged in fp32."""
    architecture = reader.architecture
    for name, tensor in trained:
        if name.endswith(LORA_DOWN):
            down = tensor
        elif name.endswith(LORA_UP):
            change, name = tensor @ down, adapted_weight(name)
            yield name, reader.read(name).float() + (change.T if architecture.packing.transposed else change)
        else:
            # Some checkpoints store a tied weight under each name. One left as it was would untie them.
            stored = (pair for each in tied_names[name] for pair in as_stored(each, tensor, reader))
            yield from ((each, part.clone()) for each, part in stored if each in reader)


def _add_adapters(model: PreTrainedModel, architecture: Architecture, settings: UptrainSettings) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_rank,  # so that merging is a plain sum
        target_modules=list(projections(architecture)),
        fan_in_fan_out=architecture.packing.transposed,
    )
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(settings.seed)
        inject_adapter_in_model(config, model)
