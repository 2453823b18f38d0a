"""Which weights train, which part of the model each belongs to, and what they amount to in a checkpoint."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.architecture import Architecture
from surgery.checkpoint.packing import stored_shapes
from surgery.checkpoint.reader import TensorReader
from surgery.choices import Part
from surgery.modeling.linear_shape import LinearShape
from surgery.settings import UptrainSettings

LORA_DOWN, LORA_UP = ".lora_A.default.weight", ".lora_B.default.weight"
LINEAR_PARTS: dict[str, Part] = {"q_": "q", "k_": "k", "o_": "o"}


def choose_trained(model: PreTrainedModel, architecture: Architecture, settings: UptrainSettings) -> None:
    """Expects a frozen model."""
    if settings.train == "lora":
        _add_adapters(model, architecture, settings)
        return
    attention = tuple(map(architecture.attention_prefix, range(architecture.layers)))
    for name, weight in model.named_parameters():
        weight.requires_grad_(settings.train == "all" or name.startswith(attention))


def part_of(name: str, architecture: Architecture) -> Part:
    """Where a stock model fuses Q, K and V in one tensor, that counts as Q.

    A linear layer's gates and norm belong to its value heads.
    """
    if linear_shape_of(name, architecture):
        member = name.partition(f".{architecture.family.attention}.")[2]
        return LINEAR_PARTS.get(member[:2], "v")
    packing = architecture.packing
    parts: tuple[Part, ...] = "o", "q", "k", "v"
    for part, module in zip(parts, (packing.output, *packing.qkv), strict=False):
        if f".{architecture.family.attention}.{module}." in name:
            return part
    return "rest"


def projections(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Every linear map in attention, by its module's name, with its stored shape."""
    return {
        name.removesuffix(".weight"): shape
        for layer in range(architecture.layers)
        for name, shape in stored_shapes(architecture, layer).items()
        if name.endswith(".weight") and len(shape) == 2
    }


def linear_shape_of(name: str, architecture: Architecture) -> LinearShape | None:
    inside = (
        s for layer, s in architecture.linear.items() if name.startswith(architecture.attention_prefix(layer))
    )
    return next(inside, None)


def adapted_weight(name: str) -> str:
    """The checkpoint's weight that a trained tensor is, or adapts, or is the bias of."""
    for suffix in (LORA_DOWN, LORA_UP, ".bias"):
        if name.endswith(suffix):
            return name.removesuffix(suffix) + ".weight"
    return name


def stored_name(name: str, architecture: Architecture) -> str:
    """transformers renames some families' heads as it loads them."""
    return architecture.head_weight if name == "lm_head.weight" else name


def checkpoint_tensors(
    trained: Iterable[tuple[str, Tensor]], reader: TensorReader
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, with adapters merged in fp32."""
    architecture = reader.architecture
    stored_head = f"{architecture.family.head}.weight"
    for name, tensor in trained:
        if name.endswith(LORA_DOWN):
            down = tensor
        elif name.endswith(LORA_UP):
            change, name = tensor @ down, adapted_weight(name)
            yield name, reader.read(name).float() + (change.T if architecture.packing.transposed else change)
        else:
            name = stored_name(name, architecture)
            yield name, tensor
            # Some checkpoints store a tied head as well. Left as it was, it would untie them.
            if name == architecture.head_weight != stored_head and stored_head in reader.names(None):
                yield stored_head, tensor.clone()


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
