"""Which weights train, which part of the model each belongs to, and what they amount to in a checkpoint."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from surgery.architecture.model import Architecture
from surgery.checkpoint.experts import one_by_one
from surgery.checkpoint.qkv_layout import stored_shapes
from surgery.checkpoint.reader import TensorReader
from surgery.modeling.linear_shape import LinearShape
from surgery.settings.base import UptrainSettings
from surgery.settings.choices import Part

LORA_DOWN, LORA_UP = ".lora_A.default.weight", ".lora_B.default.weight"
# By the first letters of a name in one of our own modules. The rest is on the value path.
OWN_PARTS: dict[str, Part] = {"q_": "q", "k_": "k", "ro": "k", "o_": "o"}


def choose_trained(model: PreTrainedModel, architecture: Architecture, settings: UptrainSettings) -> None:
    """Expects a frozen model."""
    if settings.train == "lora":
        _add_adapters(model, architecture, settings)
        return
    attention = tuple(map(architecture.attention_prefix, range(architecture.layers)))
    for name, weight in model.named_parameters():
        weight.requires_grad_(settings.train == "all" or name.startswith(attention))


def part_of(name: str, architecture: Architecture) -> Part:
    """Q and K include their norms. Where a stock model fuses Q, K and V in one tensor, that counts as Q.

    A linear layer's gates and norm belong to its value heads, and so does a latent.
    """
    prefixes = map(architecture.attention_prefix, range(architecture.layers))
    if (prefix := next(filter(name.startswith, prefixes), None)) is None:
        return "rest"
    member, packing = name.removeprefix(prefix), architecture.packing
    if linear_shape_of(name, architecture) or architecture.latent:
        return OWN_PARTS.get(member[:2], "v")
    parts: tuple[Part, ...] = "o", "q", "k", "v"
    modules = dict(zip((packing.output, *packing.qkv), parts, strict=False))
    modules |= zip(
        architecture.head_norms.modules if architecture.head_norms else (), parts[1:], strict=False
    )
    return next((part for module, part in modules.items() if member.startswith(f"{module}.")), "rest")


def projections(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Every linear map in attention, by its module's name, with its stored shape."""
    return {
        name.removesuffix(".weight"): shape
        for layer in range(architecture.layers)
        for name, shape in stored_shapes(architecture, layer).items()
        if name.endswith(".weight") and len(shape) == 2 and not name.endswith("_norm.weight")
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
