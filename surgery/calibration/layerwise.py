"""The pass: load a block, observe it, replace its attention, refit, propagate.

Two streams of hidden states go through the layers, the source's and the converted model's. Each refit moves
the converted stream towards the source's, so a layer also cancels some of the error of earlier layers.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from operator import eq

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.weights import AttentionWeights
from surgery.calibration.refit import Projection, Refitter, RunBatch, error_scale, rms
from surgery.checkpoint.reader import TensorReader
from surgery.common.runtime import Runtime
from surgery.inference.activations import Activations
from surgery.inference.block_loader import BlockLoader
from surgery.inference.blocks import Block
from surgery.inference.call import AttentionCall
from surgery.methods.layer import Example, Examples, Layer, Observations, Replace, Replacement
from surgery.methods.statistics import AttentionStatistics, Moments, Observer
from surgery.modeling.window_kernel import Reach
from surgery.results.calibration import LayerReport
from surgery.settings.convert import ConvertSettings
from surgery.text.batches import CalibrationText

SOURCE, CONVERTED = "source", "converted"
OBSERVED_SEQUENCES = 12


class LayerwisePass:
    def __init__(
        self,
        reader: TensorReader,
        converted: Architecture,
        text: CalibrationText,
        activations: Activations,
        runtime: Runtime,
        settings: ConvertSettings,
    ) -> None:
        self._reader, self._text, self._runtime, self._seed = reader, text, runtime, settings.seed
        self._refits, self._cache_bits = settings.changes_weights, settings.cache_bits
        self.activations = activations
        self._refitter = Refitter(activations, text, runtime)
        self.source = BlockLoader(reader.architecture, runtime)
        for index, hidden in enumerate(
            self.source.embed(reader, ((b.tokens, b.positions) for b in text.batches))
        ):
            activations[SOURCE, index] = activations[CONVERTED, index] = hidden
        self._converted = self.source.converted(converted, self._cache_bits)
        same = map(eq, reader.architecture.shapes, converted.shapes)
        self._first_changed = 0 if self._cache_bits else len(list(takewhile(bool, same)))

    def convert_layer(self, layer: int, method: Replace) -> tuple[dict[str, Tensor], LayerReport]:
        """Advance both streams by one block. Returns the tensors that changed, as they will be stored."""
        architecture, streams = self._reader.architecture, self.activations
        tensors = self._reader.read_all(self._reader.names(layer), self._runtime.device)
        at = [batch.positions for batch in self._text.batches]
        precise = self.source.needs_fp32(layer, tensors, streams[SOURCE, 0][:1], at[0])
        block = self.source.block(layer, tensors, precise)
        for index in range(len(self._text.batches)):
            streams["source_attended", index], result = block.at(at[index])(streams[SOURCE, index])
            streams[SOURCE, index] = self.source.finite(result, layer)

        new, replacement = self._replace_attention(block, tensors, method, layer)
        steps = list(replacement.steps)
        if layer < self._first_changed:
            for index in range(len(self._text.batches)):
                streams.pop(("source_attended", index))
                streams[CONVERTED, index] = streams[SOURCE, index]
            return new, LayerReport(layer, 0.0, 0.0, [], [], precise)
        old = architecture.attention_tensors(layer)
        tensors = {name: t for name, t in tensors.items() if name not in old} | new
        block = self._converted.block(layer, tensors, precise)

        def attend(index: int) -> tuple[Tensor, Tensor]:
            heads, attended = block.at(at[index]).attend(streams[CONVERTED, index])
            return heads, self.source.finite(attended, layer)

        def finish(index: int) -> tuple[Tensor, Tensor]:
            neurons, result = block.at(at[index]).finish(
                streams[CONVERTED, index], streams.pop(("attended", index))
            )
            return neurons, self.source.finite(result, layer)

        def refit(name: str, projection: Projection, run: RunBatch, goal: str, stream: str) -> None:
            refitted, step = self._refitter.refit(name, projection, run, goal, stream)
            steps.append(step)
            new.update(refitted)

        output = architecture.attention_prefix(layer) + self._converted.architecture.output_module(layer)
        mlp, fits = (
            architecture.family.mlp_output,
            self._refits and architecture.shapes[layer].convertible,
        )
        if fits:
            refit(
                "attention_output", Projection(output, tensors, False), attend, "source_attended", "attended"
            )
        if fits and mlp:
            mlp, transposed = architecture.block_prefix(layer) + mlp, architecture.family.packing.transposed
            refit(
                "mlp_output",
                Projection(mlp, tensors, transposed, architecture.feature("residual_multiplier") or 1),
                finish,
                SOURCE,
                CONVERTED,
            )
        else:
            for index, positions in enumerate(at):
                streams[CONVERTED, index] = (
                    finish(index) if fits else block.at(positions)(streams[CONVERTED, index])
                )[1]
        errors = self._refitter.held_out_errors(SOURCE, lambda index: streams[CONVERTED, index])
        return new, LayerReport(
            layer, rms(errors), rms(errors.max()), steps, replacement.head_groups, precise
        )

    def _replace_attention(
        self, block: Block, tensors: dict[str, Tensor], method: Replace, index: int
    ) -> tuple[dict[str, Tensor], Replacement]:
        """The new tensors as they will be stored, and the method's report without them."""

        def example(batch: int) -> Example:
            hidden, goal = self.activations[CONVERTED, batch], self.activations["source_attended", batch]
            bypass = block.bypass(hidden)
            scale = error_scale(bypass, goal) * self._text.batches[batch].weights.to(goal).sqrt()
            return Example(block.attention_inputs(hidden), goal - bypass, scale)

        def calls() -> Iterator[AttentionCall]:
            return (call for call, _, _ in self._calls(block, index))

        observed = Observations(
            partial(self._observe, block, index), Examples(self._text, example), self._runtime, calls
        )
        layer = Layer(
            self._reader.architecture, index, tensors, self._generator(index), observed, self._cache_bits
        )
        new = method(layer)
        return layer.to_store(new, self._converted.architecture), replace(new, attention={})

    def _generator(self, layer: int) -> torch.Generator:
        """One for each layer, so that a resumed run draws the same numbers."""
        return torch.Generator().manual_seed(self._seed * 4096 + layer)

    def _observe(self, block: Block, layer: int, weights: AttentionWeights) -> AttentionStatistics:
        """Statistics of the source's attention on the converted stream, which the new heads will read."""
        text, streams = self._text, self.activations
        fitted = text.indices("fit")

        def inputs(indices: list[int], positions: slice) -> Iterator[Tensor]:
            for index in indices:
                yield block.attention_inputs(streams[CONVERTED, index][:, positions]).flatten(0, 1)

        later = Moments.of(inputs(fitted, slice(1, None)))
        first = Moments.of(inputs(text.indices("prefix"), slice(1)))
        observer, generator = (
            Observer(weights, later, first, block.rotary_frequencies(), text.span),
            self._generator(layer),
        )
        for call, scale, importance in self._calls(block, layer):
            observer.add(call, scale, importance, generator)
        return observer.statistics()

    def _calls(self, block: Block, layer: int) -> Iterator[tuple[AttentionCall, Tensor, Tensor]]:
        """A few sequences of the converted stream, each with its tokens' error scales and weights."""
        text, streams, shape = self._text, self.activations, self._converted.architecture.shapes[layer]
        rows = (
            (index, row) for index in text.indices("fit") for row in range(len(text.batches[index].tokens))
        )
        for index, row in islice(rows, OBSERVED_SEQUENCES):
            sequence, batch = streams[CONVERTED, index][row], text.batches[index]
            call = block.at(batch.positions).attention_call(sequence)
            if (window := shape.sliding_window) != self._reader.architecture.sliding_windows[layer]:
                call = replace(call, heads=replace(call.heads, reach=Reach(window or len(sequence), 1)))
            yield (
                call,
                error_scale(block.bypass(sequence), streams["source_attended", index][row]),
                batch.weights[row],
            )
