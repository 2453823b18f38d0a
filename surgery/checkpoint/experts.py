"""Translate between experts as checkpoints store them, one by one, and as transformers holds them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from surgery.modeling.family import Experts


def stacked(block: Mapping[str, Tensor], experts: Experts | None) -> dict[str, Tensor]:
    """One block's tensors, by their names in it."""
    if experts is None:
        return dict(block)
    tensors = {name.replace(f"{experts.stored}.", f"{experts.loaded}."): t for name, t in block.items()}
    prefix = f"{experts.loaded}.experts."
    for stack, projections in experts.stacks.items():
        count = sum(
            name.startswith(prefix) and name.endswith(f".{projections[0]}.weight") for name in tensors
        )
        names = [f"{prefix}{expert}.{each}.weight" for expert in range(count) for each in projections]
        if names and tensors.keys() >= set(names):
            tensors[prefix + stack] = torch.cat(list(map(tensors.pop, names))).unflatten(0, (count, -1))
    return tensors


def one_by_one(name: str, tensor: Tensor, experts: Experts) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors behind one of a loaded model's."""
    name = name.replace(f".{experts.loaded}.", f".{experts.stored}.")
    owner, _, stack = name.rpartition(".")
    if stack not in experts.stacks:
        yield name, tensor
        return
    projections = experts.stacks[stack]
    for expert, rows in enumerate(tensor):
        for projection, weight in zip(projections, rows.chunk(len(projections)), strict=True):
            yield f"{owner}.{expert}.{projection}.weight", weight
