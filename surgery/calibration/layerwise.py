"""The pass: load a block, observe it, replace its attention, refit, propagate.

Two streams of hidden states go through the layers, the source's and the converted model's. Each refit aims
the converted stream at the source's, so that a layer also cancels what it can of the error before it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from surgery.architecture import Architecture
from surgery.attention import AttentionWeights
from surgery.calibration.activations import Activations
from surgery.calibration.blocks import Block, Skeleton
from surgery.calibration.regression import Correction, Regression
from surgery.calibration.report import LayerReport, Step
from surgery.calibration.statistics import AttentionStatistics, Moments, Observer
from surgery.calibration.windows import CalibrationText
from surgery.checkpoint.packing import pack, stored_shapes, unpack
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.writer import rounded
from surgery.errors import SurgeryError
from surgery.runtime import Runtime

# From a layer's weights and statistics to its new weights, and which source heads each new one stands for.
Method = Callable[[AttentionWeights, AttentionStatistics], tuple[AttentionWeights, list[list[int]]]]

SOURCE, CONVERTED = "source", "converted"
OBSERVED_WINDOWS = 8
# A refit's damping, as a share of each feature's variance, is one of these times its features over the
# tokens. Held-out text picks it, and the step's length: with few tokens a feature, a whole step overfits.
DAMPINGS = (2.0, 16.0)
STEP_LENGTHS = (1.0, 0.5, 0.75, 1.25, 1.5, 2.0)
# Attention whose output moves by more than this in the runtime's dtype runs in fp32 instead.
ROUNDING_TOLERANCE = 0.03


class LayerwisePass:
    def __init__(
        self,
        reader: TensorReader,
        converted: Architecture,
        text: CalibrationText,
        activations: Activations,
        runtime: Runtime,
        seed: int,
    ) -> None:
        self._reader, self._text, self._runtime, self._seed = reader, text, runtime, seed
        self.activations = activations
        self.source = Skeleton(reader.architecture, runtime)
        for index, hidden in enumerate(self.source.embed(reader, [batch.tokens for batch in text.batches])):
            activations[SOURCE, index] = activations[CONVERTED, index] = hidden
        self._converted = self.source.converted(converted)

    def convert_layer(self, layer: int, method: Method) -> tuple[dict[str, Tensor], LayerReport]:
        """Advance both streams by one block. Returns the tensors that changed, as they will be stored."""
        architecture, streams = self._reader.architecture, self.activations
        tensors = self._reader.read_all(self._reader.names(layer))
        precise = self._needs_fp32(layer, tensors)
        block = self.source.block(layer, tensors, precise)
        for index in range(len(self._text.batches)):
            streams["source_attended", index], result = block(streams[SOURCE, index])
            streams[SOURCE, index] = self._finite(result, layer)

        new, head_groups = self._replace_attention(block, unpack(tensors, architecture, layer), method, layer)
        tensors = {
            name: t for name, t in tensors.items() if name not in stored_shapes(architecture, layer)
        } | new
        block = self._converted.block(layer, tensors, precise)

        def attend(index: int) -> tuple[Tensor, Tensor]:
            return block.attend(streams[CONVERTED, index])

        def finish(index: int) -> tuple[Tensor, Tensor]:
            return block.finish(streams[CONVERTED, index], streams.pop(("attended", index)))

        output = _Projection(f"{architecture.attention_prefix(layer)}o_proj", tensors, transposed=False)
        mlp = _Projection(
            architecture.block_prefix(layer) + architecture.family.mlp_output,
            tensors,
            architecture.family.packing.transposed,
        )
        steps = []
        for name, projection, run, goal, stream in (
            ("attention_output", output, attend, "source_attended", "attended"),
            ("mlp_output", mlp, finish, SOURCE, CONVERTED),
        ):
            refitted, step = self._refit(name, projection, run, goal, stream, layer)
            steps.append(step)
            new |= refitted
        errors = self._held_out_errors(SOURCE, lambda index: streams[CONVERTED, index])
        return new, LayerReport(layer, _rms(errors), _rms(errors.max()), steps, head_groups, precise)

    def _needs_fp32(self, layer: int, tensors: dict[str, Tensor]) -> bool:
        """Some models have logits so large that 16 bits leave only noise of them."""
        if self._runtime.dtype == torch.float32:
            return False
        window = self.activations[SOURCE, 0][:1]
        rough, exact = (self.source.block(layer, tensors, p).attend(window)[0].float() for p in (False, True))
        return not (rough - exact).norm() <= ROUNDING_TOLERANCE * exact.norm()

    def _replace_attention(
        self, block: Block, weights: AttentionWeights, method: Method, layer: int
    ) -> tuple[dict[str, Tensor], list[list[int]]]:
        statistics = self._observe(block, weights.to(self._runtime.device, torch.float32), layer)
        solver = self._runtime.solver
        new_weights, head_groups = method(weights.to(solver).to(torch.float64), statistics.exact(solver))
        packed = pack(new_weights, self._reader.architecture.attention_prefix(layer))
        return {name: rounded(name, t.cpu(), weights.k.dtype) for name, t in packed.items()}, head_groups

    def _observe(self, block: Block, weights: AttentionWeights, layer: int) -> AttentionStatistics:
        """The source's attention, on the converted stream: that is what the new heads will be fed."""
        text, streams = self._text, self.activations
        fitted = text.indices("fit")

        def inputs(indices: list[int], positions: slice) -> Iterator[Tensor]:
            for index in indices:
                yield block.attention_inputs(streams[CONVERTED, index][:, positions]).flatten(0, 1)

        later = Moments.of(inputs(fitted, slice(1, None)))
        first = Moments.of(inputs(text.indices("opening"), slice(1)))
        observer = Observer(weights, later, first, block.rotary_frequencies())
        generator = torch.Generator().manual_seed(self._seed * 4096 + layer)
        windows = (
            pair
            for index in fitted
            for pair in zip(streams[CONVERTED, index], streams["source_attended", index], strict=True)
        )
        for window, goal in islice(windows, OBSERVED_WINDOWS):
            observer.add(block.attention_call(window), _error_scale(window, goal), generator)
        return observer.statistics()

    def _refit(
        self,
        name: str,
        projection: "_Projection",
        run: Callable[[int], tuple[Tensor, Tensor]],
        goal: str,
        stream: str,
        layer: int,
    ) -> tuple[dict[str, Tensor], Step]:
        """`run` gives a batch's inputs to the projection, and the hidden states after it, kept as `stream`.

        Returns the corrected tensors, if they help on held-out text, and what was measured there.
        """
        streams, runtime = self.activations, self._runtime
        outputs, inputs = projection.weight.shape
        regression = Regression(inputs, outputs, runtime.device, runtime.dtype)
        for index, batch in enumerate(self._text.batches):
            features, result = run(index)
            streams["features", index], streams[stream, index] = features, self._finite(result, layer)
            if batch.role != "held_out":
                wanted, result = streams[goal, index].flatten(0, 1), result.flatten(0, 1)
                regression.add(features.flatten(0, 1), wanted - result, _error_scale(result, wanted))
        dampings = [damping * inputs / self._text.tokens for damping in DAMPINGS]
        solutions = regression.solve(dampings, projection.bias is not None)
        correction, length = self._best_correction(solutions, goal, stream)
        del regression
        tensors, correction = projection.corrected(correction, length)

        def corrected(index: int) -> Tensor:
            return correction(streams["features", index]).add_(streams[stream, index])

        before = _rms(self._held_out_errors(goal, lambda index: streams[stream, index]))
        after = _rms(self._held_out_errors(goal, corrected))
        step = Step(name, correction.damping, length, before, after, kept=after < before)
        for index in range(len(self._text.batches)):
            if step.kept:
                streams[stream, index] = corrected(index)
            streams.pop(("features", index))
        return tensors if step.kept else {}, step

    def _best_correction(
        self, solutions: Iterable[Correction], goal: str, stream: str
    ) -> tuple[Correction, float]:
        """The solution, and the multiple of it, that leave the least held-out error."""
        streams, held_out = self.activations, self._text.indices("held_out")

        def error(changes: dict[int, Tensor], length: float) -> float:
            return _rms(self._held_out_errors(goal, lambda i: streams[stream, i] + length * changes[i]))

        tried = []
        for solution in solutions:
            changes = {index: solution(streams["features", index]) for index in held_out}
            tried += [(error(changes, length), solution, length) for length in STEP_LENGTHS]
        return min(tried, key=lambda trial: trial[0])[1:]

    def _held_out_errors(self, goal: str, result: Callable[[int], Tensor]) -> Tensor:
        """Each window's mean squared relative error."""
        errors = []
        for index in self._text.indices("held_out"):
            ours, theirs = result(index), self.activations[goal, index]
            errors.append(((ours - theirs) * _error_scale(ours, theirs)[..., None]).square().mean(dim=(1, 2)))
        return torch.cat(errors)

    def _finite(self, hidden: Tensor, layer: int) -> Tensor:
        if not hidden.sum().isfinite():
            raise SurgeryError(
                f"Layer {layer} of {self._reader.name} gives non-finite activations in "
                f"{self._runtime.dtype_name}. If they stay with --dtype float32, its weights are broken."
            )
        return hidden


class _Projection:
    """A linear layer among a block's stored tensors."""

    def __init__(self, name: str, tensors: dict[str, Tensor], transposed: bool) -> None:
        self._name, self._transposed = name, transposed
        stored = tensors[f"{name}.weight"]
        self.weight, self.bias = stored.T if transposed else stored, tensors.get(f"{name}.bias")

    def corrected(self, correction: Correction, length: float) -> tuple[dict[str, Tensor], Correction]:
        """The tensors to store, and the correction that they amount to once they are rounded."""
        weight, bias = length * correction.weight, length * correction.bias
        new_weight = (self.weight + weight.cpu()).to(self.weight.dtype)
        tensors = {f"{self._name}.weight": new_weight.T if self._transposed else new_weight}
        if self.bias is not None:
            new_bias = tensors[f"{self._name}.bias"] = (self.bias + bias.cpu()).to(self.bias.dtype)
            bias = (new_bias.float() - self.bias).to(bias)
        return tensors, replace(correction, weight=(new_weight.float() - self.weight).to(weight), bias=bias)


def _error_scale(ours: Tensor, theirs: Tensor) -> Tensor:
    """1 / RMS for each token, since the next norm divides by it.

    The larger of the two counts. Otherwise a token that has wrongly become a sink would outweigh all others.
    """
    lengths = torch.maximum(*(torch.linalg.vector_norm(t, dim=-1) for t in (ours, theirs)))
    return ours.shape[-1] ** 0.5 / lengths.clamp(min=1e-6)


def _rms(squared_errors: Tensor) -> float:
    return squared_errors.mean().sqrt().item()
