"""The one loop over a model's blocks. It holds one block at a time, and moves named streams through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from torch import Tensor

from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.data.marked import Positions
from surgery.errors import SurgeryError
from surgery.inference.activations import Activations
from surgery.inference.block_loader import BlockLoader
from surgery.inference.blocks import Block


class Positioned(Protocol):
    @property
    def tokens(self) -> Tensor: ...
    @property
    def positions(self) -> Positions: ...


@dataclass(frozen=True)
class Stream:
    """One tensor for each batch of a text."""

    name: str
    positions: list[Positions]
    activations: Activations

    def __getitem__(self, index: int) -> Tensor:
        return self.activations[self.name, index]

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        self.activations[self.name, index] = tensor

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def pop(self, index: int) -> Tensor:
        return self.activations.pop((self.name, index))

    def drain(self) -> list[Tensor]:
        return list(map(self.pop, range(len(self))))

    def clear(self) -> None:
        for index in range(len(self)):
            self.activations.discard((self.name, index))

    def beside(self, name: str) -> "Stream":
        """Another stream of the same text."""
        return replace(self, name=name)

    def fill(self, tensors: Iterable[Tensor]) -> "Stream":
        for index, tensor in enumerate(tensors):
            self[index] = tensor
        return self


@dataclass
class Visit:
    """A layer, as a pass reaches it. Its weights are read when they are asked for."""

    runner: "BlockRunner"
    layer: int
    stream: Stream

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.runner.reader.read_all(self.runner.reader.names(self.layer), self.runner.runtime.device)

    @property
    def precise(self) -> bool:
        """Whether its attention runs in fp32. The first pass finds out, before it moves its stream."""
        known, stream = self.runner.precise, self.stream
        if self.layer not in known:
            sample = stream[0][:1], stream.positions[0]
            known[self.layer] = self.runner.loader.needs_fp32(self.layer, self.tensors, *sample)
        return known[self.layer]

    @cached_property
    def block(self) -> Block:
        """As the checkpoint has it."""
        return self.runner.loader.block(self.layer, self.tensors, self.precise)

    def tensors_with(self, new: dict[str, Tensor]) -> dict[str, Tensor]:
        """With `new` in place of its attention's, and of any others that `new` names."""
        old = self.runner.reader.architecture.attention_tensors(self.layer)
        return {name: tensor for name, tensor in self.tensors.items() if name not in old} | new

    def advance(self, stream: Stream, block: Block) -> None:
        for index, positions in enumerate(stream.positions):
            stream[index] = self.finite(block.at(positions).output(stream[index]))

    def finite(self, hidden: Tensor) -> Tensor:
        if not hidden.sum().isfinite():
            raise SurgeryError(
                f"Layer {self.layer} of {self.runner.reader.name} gives non-finite activations in "
                f"{self.runner.runtime.dtype_name}. If --dtype float32 does too, its weights are broken."
            )
        return hidden


# Sends the gradient back through a block, and gives those by the weights with these full names.
Back = Callable[[Block, list[str]], dict[str, Tensor]]


@dataclass(frozen=True)
class BlockRunner:
    reader: TensorReader
    loader: BlockLoader
    activations: Activations
    runtime: Runtime
    precise: dict[int, bool] = field(default_factory=dict)  # by layer

    @classmethod
    def of(cls, reader: TensorReader, scratch: Path, runtime: Runtime) -> "BlockRunner":
        """Activations that outgrow memory go to `scratch`."""
        loader = BlockLoader(reader.architecture, runtime)
        return cls(reader, loader, Activations.within_budget(scratch, runtime), runtime)

    def embed(self, name: str, batches: Sequence[Positioned]) -> Stream:
        """The first block's inputs. Blocks can run only at positions that have been embedded."""
        inputs = self.loader.embed(self.reader.read, ((each.tokens, each.positions) for each in batches))
        return Stream(name, [each.positions for each in batches], self.activations).fill(inputs)

    def run(
        self,
        stream: Stream,
        step: Callable[[Visit], None],
        description: str | None = None,
        layers: range | None = None,
        work: Callable[[int], float] = lambda _: 1,
    ) -> None:
        """`step` moves `stream`, and any others, through the block that it is given."""
        order = range(self.reader.architecture.layers) if layers is None else layers
        for layer in track(order, description, work) if description else order:
            step(Visit(self, layer, stream))

    def forward(
        self,
        stream: Stream,
        block_of: Callable[[Visit], Block] = lambda visit: visit.block,
        description: str | None = None,
        keeps_inputs: bool = False,
    ) -> Stream:
        """With `keeps_inputs`, `backward` can follow."""

        def step(visit: Visit) -> None:
            if keeps_inputs:
                stream.beside(f"{stream.name}-input-{visit.layer}").fill(stream)
            visit.advance(stream, block_of(visit))

        self.run(stream, step, description)
        return stream

    def kept_input(self, stream: Stream, layer: int) -> Tensor:
        return stream.beside(f"{stream.name}-input-{layer}").pop(0)

    def backward(self, stream: Stream, gradient: Tensor, step: Callable[[Visit, Back], None]) -> None:
        """Of a stream of one batch, from the gradient by its last states. Each block is run again."""
        (positions,) = stream.positions

        def back(layer: int, block: Block, names: list[str]) -> dict[str, Tensor]:
            nonlocal gradient
            hidden = self.kept_input(stream, layer)
            inner = [name.removeprefix(self.reader.architecture.block_prefix(layer)) for name in names]
            gradient, *by_weights = block.at(positions).gradients(hidden, gradient, inner)
            return dict(zip(names, by_weights, strict=True))

        layers = range(self.reader.architecture.layers)[::-1]
        self.run(stream, lambda visit: step(visit, partial(back, visit.layer)), layers=layers)
