"""Refit a projection to move the converted stream towards the source's, if that helps on held-out text."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from surgery.calibration.held_out import by_kind, spares_every_kind
from surgery.common.runtime import Runtime
from surgery.inference.runner import Stream
from surgery.methods.regression import Correction, Regression, error_scale, rms
from surgery.results.calibration import Step
from surgery.text.batches import CalibrationText

# A refit's damping, as a share of each feature's variance, is one of these times its features over the
# tokens. Held-out text picks it, and the step's length: with few tokens a feature, a whole step overfits.
DAMPINGS = (2.0, 16.0)
STEP_LENGTHS = (1.0, 0.5, 0.75, 1.25, 1.5, 2.0)

KIND_TOLERANCE = 1.1  # the factor by which a refit may raise the squared error on one kind of text

RunBatch = Callable[[int], tuple[Tensor, Tensor]]


class Projection:
    """A linear layer among a block's stored tensors."""

    def __init__(
        self, name: str, tensors: dict[str, Tensor], transposed: bool, multiplier: float = 1
    ) -> None:
        """The block multiplies its output by `multiplier`."""
        self._name, self._transposed, self._multiplier = name, transposed, multiplier
        stored = tensors[f"{name}.weight"]
        self.weight, self.bias = stored.T if transposed else stored, tensors.get(f"{name}.bias")

    def corrected(self, correction: Correction, length: float) -> tuple[dict[str, Tensor], Correction]:
        """The tensors to store, and the correction that they amount to once they are rounded."""
        length, multiplier = length / self._multiplier, self._multiplier
        weight, bias = length * correction.weight, length * correction.bias
        new_weight = (self.weight + weight.to(self.weight.device)).to(self.weight.dtype)
        tensors = {f"{self._name}.weight": new_weight.T if self._transposed else new_weight}
        if self.bias is not None:
            new_bias = (self.bias + bias.to(self.bias.device)).to(self.bias.dtype)
            tensors[f"{self._name}.bias"] = new_bias
            bias = (new_bias.float() - self.bias).to(bias)
        weight = (new_weight.float() - self.weight).to(weight).mul_(multiplier)
        return tensors, replace(correction, weight=weight, bias=bias * multiplier)


class Refitter:
    def __init__(self, text: CalibrationText, runtime: Runtime) -> None:
        self._text, self._runtime, self._held_out = text, runtime, text.indices("held_out")

    def refit(
        self, name: str, projection: Projection, run: RunBatch, goal: Stream, stream: Stream
    ) -> tuple[dict[str, Tensor], Step]:
        """`run` gives a batch's inputs to the projection, and the hidden states after it, kept in `stream`.

        Returns the corrected tensors, if they help on held-out text, and what was measured there.
        """
        features, runtime = stream.beside("features"), self._runtime
        outputs, inputs = projection.weight.shape
        regression = Regression(inputs, outputs, runtime.device, runtime.dtype)
        for index, batch in enumerate(self._text.batches):
            given, result = run(index)
            features[index], stream[index] = given, result
            if batch.role != "held_out":
                wanted, result = goal[index].flatten(0, 1), result.flatten(0, 1)
                scale = error_scale(result, wanted) * batch.weights.flatten().to(wanted).sqrt()
                regression.add(given.flatten(0, 1), wanted - result, scale)
        dampings = [damping * inputs / self._text.tokens for damping in DAMPINGS]
        solutions = regression.solve(dampings, projection.bias is not None)
        correction, length = self._best_correction(solutions, features, goal, stream)
        del regression
        tensors, correction = projection.corrected(correction, length)

        def corrected(index: int) -> Tensor:
            return correction(features[index]).add_(stream[index])

        was, now = (self._token_errors(goal, each) for each in (stream.__getitem__, corrected))
        before, after = rms(self._by_sequence(was)), rms(self._by_sequence(now))
        held_out = [self._text.batches[index] for index in self._held_out]
        spared = spares_every_kind(by_kind(held_out, was), by_kind(held_out, now), KIND_TOLERANCE)
        step = Step(name, correction.damping, length, before, after, kept=after < before and spared)
        for index in range(len(self._text.batches)):
            if step.kept:
                stream[index] = corrected(index)
            features.pop(index)
        return tensors if step.kept else {}, step

    def _best_correction(
        self, solutions: Iterable[Correction], features: Stream, goal: Stream, stream: Stream
    ) -> tuple[Correction, float]:
        """The solution, and the multiple of it, that leave the least held-out error."""

        def error(changes: dict[int, Tensor], length: float) -> float:
            return rms(self.held_out_errors(goal, lambda i: stream[i] + length * changes[i]))

        tried = []
        for solution in solutions:
            changes = {index: solution(features[index]) for index in self._held_out}
            tried += [(error(changes, length), solution, length) for length in STEP_LENGTHS]
        return min(tried, key=lambda trial: trial[0])[1:]

    def held_out_errors(self, goal: Stream, result: Callable[[int], Tensor]) -> Tensor:
        """Each sequence's weighted mean squared relative error."""
        return self._by_sequence(self._token_errors(goal, result))

    def _token_errors(self, goal: Stream, result: Callable[[int], Tensor]) -> list[Tensor]:
        pairs = ((result(index), goal[index]) for index in self._held_out)
        return [
            ((ours - theirs) * error_scale(ours, theirs)[..., None]).square().mean(dim=2).cpu()
            for ours, theirs in pairs
        ]

    def _by_sequence(self, errors: list[Tensor]) -> Tensor:
        weights = (self._text.batches[index].weights for index in self._held_out)
        return torch.cat(
            [(each * w).sum(dim=1) / w.sum(dim=1) for each, w in zip(errors, weights, strict=True)]
        )
