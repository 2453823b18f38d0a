"""What the pass shows a method of one layer, and what it takes back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.calibration.batches import CalibrationText, Role
from surgery.calibration.statistics import AttentionStatistics
from surgery.common.runtime import Runtime
from surgery.modeling.linear_shape import LinearShape
from surgery.results.calibration import Step


@dataclass(frozen=True)
class Example:
    inputs: Tensor  # [sequences, tokens, hidden], after the block's norm
    wanted: Tensor  # [sequences, tokens, hidden]: it would bring the converted stream back to the source's
    scale: Tensor  # [sequences, tokens]: the factor by which each token's error counts

    def __getitem__(self, crop: tuple[slice, slice]) -> "Example":
        return Example(self.inputs[crop], self.wanted[crop], self.scale[crop])

    def squared_error(self, output: Tensor) -> Tensor:
        return ((output - self.wanted) * self.scale[..., None]).square().mean()


@dataclass(frozen=True)
class Examples:
    """One for each batch of the text, made when it is asked for."""

    text: CalibrationText
    make: Callable[[int], Example]

    def of(self, *roles: Role) -> Iterator[Example]:
        return map(self.make, self.text.indices(*roles))


@dataclass(frozen=True)
class Layer:
    weights: AttentionWeights  # the source's, in fp32 on the runtime's device
    linear: LinearShape | None  # if it is to become linear
    statistics: Callable[[], AttentionStatistics]  # in float64; gathered only when asked for
    examples: Examples
    runtime: Runtime
    seed: int


@dataclass(frozen=True)
class Replacement:
    attention: AttentionWeights | dict[str, Tensor]  # for softmax, or tensors by their names in a new module
    head_groups: list[list[int]] = field(default_factory=list)  # the source's K/V heads behind each new one
    steps: list[Step] = field(default_factory=list)


Method = Callable[[Layer], Replacement]
