"""What a transform is given of one layer, and what it returns. It does not import transformers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from surgery.architecture.cache_types import CacheType
from surgery.architecture.model import Architecture
from surgery.architecture.weights import AttentionWeights
from surgery.checkpoint.qkv_layout import pack, unpack
from surgery.checkpoint.writer import rounded
from surgery.common.runtime import Runtime
from surgery.data.marked import Role
from surgery.inference.call import Attend, AttentionCall, Heads
from surgery.results.calibration import Step

if TYPE_CHECKING:
    from surgery.methods.statistics import AttentionStatistics


@dataclass(frozen=True)
class Example:
    inputs: Tensor  # [sequences, tokens, hidden], after the block's norm
    wanted: Tensor  # [sequences, tokens, hidden]: the output that would restore the source's stream
    scale: Tensor  # [sequences, tokens]: the factor by which each token's error counts

    def __getitem__(self, crop: tuple[slice, slice]) -> "Example":
        return Example(self.inputs[crop], self.wanted[crop], self.scale[crop])

    def squared_error(self, output: Tensor) -> Tensor:
        return ((output - self.wanted) * self.scale[..., None]).square().mean()


@dataclass(frozen=True)
class Examples:
    """One for each batch of the text, made when it is asked for."""

    batches: list[tuple[Role, int]]  # each one's role, and its count of tokens
    make: Callable[[int], Example]

    def indices(self, *roles: Role) -> list[int]:
        return [index for index, (role, _) in enumerate(self.batches) if role in roles]

    def tokens(self, index: int) -> int:
        return self.batches[index][1]

    def of(self, *roles: Role) -> Iterator[Example]:
        return map(self.make, self.indices(*roles))


@dataclass(frozen=True)
class Observations:
    """What the calibration pass knows about a layer."""

    gather: Callable[[AttentionWeights], "AttentionStatistics"]  # costs a pass, so it runs on demand
    examples: Examples
    runtime: Runtime
    calls: Callable[[], Iterator[AttentionCall]]  # of a few sequences


@dataclass(frozen=True)
class Replacement:
    # Softmax weights, or tensors by their names in the module.
    attention: AttentionWeights | dict[str, Tensor]
    head_groups: list[list[int]] = field(default_factory=list)  # the source's K/V heads behind each new one
    steps: list[Step] = field(default_factory=list)
    beside: dict[str, Tensor] = field(default_factory=dict)  # other tensors, by their names in the module


@dataclass(frozen=True)
class Layer:
    model: Architecture  # before the conversion
    index: int
    stored: Mapping[str, Tensor]  # by full name, as the checkpoint holds them
    generator: torch.Generator
    observations: Observations | None = None  # None when the conversion reads no text
    cache: CacheType | None = None  # of a rounded cache that the new layer must suit

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The attention's, by their names in its module."""
        prefix = self.model.attention_prefix(self.index)
        return {
            name: self.stored[prefix + name] for name in self.model.shapes[self.index].tensors(self.model)
        }

    @property
    def observed(self) -> Observations:
        assert self.observations is not None
        return self.observations

    @cached_property
    def weights(self) -> AttentionWeights:
        """Of a softmax layer. During calibration they are in fp32, on the device."""
        weights = unpack(self.stored, self.model, self.index)
        return weights.to(self.observed.runtime.device, torch.float32) if self.observations else weights

    @cached_property
    def for_solving(self) -> tuple[AttentionWeights, "AttentionStatistics"]:
        """Both in float64."""
        solver = self.observed.runtime.solver
        return self.weights.to(solver).to(torch.float64), self.observed.gather(self.weights).exact(solver)

    def to_store(self, new: Replacement, converted: Architecture) -> dict[str, Tensor]:
        """The replacement's tensors by their full names, in the checkpoint's dtype, and where its own are."""
        named, tensors, own = new.beside, {}, next(iter(self.tensors.values()), torch.empty(0))
        if isinstance(new.attention, AttentionWeights):
            tensors = pack(new.attention, converted, self.index)
        else:
            named = named | new.attention
        tensors |= {converted.attention_prefix(self.index) + name: t for name, t in named.items()}
        return {name: rounded(name, tensor, own.dtype).to(own.device) for name, tensor in tensors.items()}


StandIn = Callable[[Heads], Attend]  # from a layer's heads on one whole sequence
