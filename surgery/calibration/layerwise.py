"""One layer of the pass: observe its attention, replace it, refit the block, and move the streams on.

Two streams of hidden states go through the layers, the source's and the converted model's. Each refit moves
the converted stream towards the source's, so a layer also cancels some of the error of earlier layers.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from operator import eq

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.weights import AttentionWeights
from surgery.calibration.refit import Projection, Refitter
from surgery.inference.blocks import Block
from surgery.inference.call import AttentionCall
from surgery.inference.runner import BlockRunner, Visit
from surgery.methods.layer import Example, Examples, Layer, Observations, Replacement
from surgery.methods.regression import error_scale, rms
from surgery.methods.statistics import AttentionStatistics, observe
from surgery.modeling.window_kernel import Reach
from surgery.results.calibration import LayerReport, Step
from surgery.settings.convert import ConvertSettings
from surgery.text.batches import CalibrationText
from surgery.transforms.registry import convert_attention

OBSERVED_SEQUENCES = 12


class LayerwisePass:
    def __init__(
        self, runner: BlockRunner, converted: Architecture, text: CalibrationText, settings: ConvertSettings
    ) -> None:
        self._model, self._converted_model = runner.reader.architecture, converted
        self._text, self._runtime, self._settings = text, runner.runtime, settings
        self._refitter = Refitter(text, runner.runtime)
        self.source = runner.embed("source", text.batches)
        self.converted = self.source.beside("converted").fill(self.source)
        self._wanted = self.source.beside("source_attended")
        self._loader = runner.loader.converted(converted, settings.cache)
        same = map(eq, self._model.shapes, converted.shapes)
        self._first_changed = 0 if settings.cache else len(list(takewhile(bool, same)))

    def repeat_layer(self, visit: Visit, new: dict[str, Tensor]) -> None:
        """Moves both streams through a layer that an earlier run converted."""
        visit.advance(self.source, visit.block)
        visit.advance(self.converted, self._loader.block(visit.layer, visit.tensors_with(new), visit.precise))

    def convert_layer(self, visit: Visit) -> tuple[dict[str, Tensor], LayerReport]:
        """Moves both streams through the layer. Returns the tensors that changed, as they will be stored."""
        layer, source = visit.layer, visit.block
        for index, positions in enumerate(self.source.positions):
            self._wanted[index], result = source.at(positions)(self.source[index])
            self.source[index] = visit.finite(result)

        new, replacement = self._replace_attention(visit)
        if layer < self._first_changed:
            self._wanted.clear()
            self.converted.fill(self.source)
            return new, LayerReport(layer, 0.0, 0.0, [], [], visit.precise)
        tensors, steps = visit.tensors_with(new), list(replacement.steps)
        block = self._loader.block(layer, tensors, visit.precise)
        if self._settings.changes_weights and self._model.shapes[layer].convertible:
            for refitted, step in self._refits(visit, block, tensors):
                new |= refitted
                steps.append(step)
        else:
            visit.advance(self.converted, block)
        errors = self._refitter.held_out_errors(self.source, self.converted.__getitem__)
        return new, LayerReport(
            layer, rms(errors), rms(errors.max()), steps, replacement.head_groups, visit.precise
        )

    def _refits(
        self, visit: Visit, block: Block, tensors: dict[str, Tensor]
    ) -> Iterator[tuple[dict[str, Tensor], Step]]:
        """Of O, and then of the MLP's output if the family names one."""
        model, stream, attended = self._model, self.converted, self.converted.beside("attended")

        def attend(index: int) -> tuple[Tensor, Tensor]:
            heads, result = block.at(stream.positions[index]).attend(stream[index])
            return heads, visit.finite(result)

        def finish(index: int) -> tuple[Tensor, Tensor]:
            neurons, result = block.at(stream.positions[index]).finish(stream[index], attended.pop(index))
            return neurons, visit.finite(result)

        name = model.attention_prefix(visit.layer) + self._converted_model.output_module(visit.layer)
        yield self._refitter.refit(
            "attention_output", Projection(name, tensors, False), attend, self._wanted, attended
        )
        if not model.family.mlp_output:
            stream.fill(finish(index)[1] for index in range(len(stream)))
            return
        name = model.block_prefix(visit.layer) + model.family.mlp_output
        mlp = Projection(
            name, tensors, model.family.packing.transposed, model.feature("residual_multiplier") or 1
        )
        yield self._refitter.refit("mlp_output", mlp, finish, self.source, stream)

    def _replace_attention(self, visit: Visit) -> tuple[dict[str, Tensor], Replacement]:
        """The new tensors as they will be stored, and the method's report without them."""
        block, text = visit.block, self._text

        def example(index: int) -> Example:
            hidden, goal = self.converted[index], self._wanted[index]
            bypass = block.bypass(hidden)
            scale = error_scale(bypass, goal) * text.batches[index].weights.to(goal).sqrt()
            return Example(block.attention_inputs(hidden), goal - bypass, scale)

        def gather(weights: AttentionWeights) -> AttentionStatistics:
            """Of the source's attention on the converted stream, which the new heads will read."""
            later = (block.attention_inputs(self.converted[index]) for index in text.indices("fit"))
            first = (block.attention_inputs(self.converted[index][:, :1]) for index in text.indices("prefix"))
            frequencies, generator = block.rotary_frequencies(), self._generator(visit.layer)
            return observe(weights, later, first, self._calls(visit), frequencies, text.span, generator)

        examples = Examples([(batch.role, batch.tokens.numel()) for batch in text.batches], example)
        observed = Observations(
            gather, examples, self._runtime, lambda: (each[0] for each in self._calls(visit))
        )
        generator, cache = self._generator(visit.layer), self._settings.cache
        layer = Layer(self._model, visit.layer, visit.tensors, generator, observed, cache)
        new = convert_attention(layer, self._converted_model.shapes[visit.layer], self._settings.method)
        return layer.to_store(new, self._converted_model), replace(new, attention={})

    def _generator(self, layer: int) -> torch.Generator:
        """One for each layer, so that a resumed run draws the same numbers."""
        return torch.Generator().manual_seed(self._settings.seed * 4096 + layer)

    def _calls(self, visit: Visit) -> Iterator[tuple[AttentionCall, Tensor, Tensor]]:
        """A few sequences of the converted stream, each with its tokens' error scales and weights."""
        text, window = self._text, self._converted_model.sliding_windows[visit.layer]
        rows = (
            (index, row) for index in text.indices("fit") for row in range(len(text.batches[index].tokens))
        )
        for index, row in islice(rows, OBSERVED_SEQUENCES):
            sequence, batch = self.converted[index][row], text.batches[index]
            call = visit.block.at(batch.positions).attention_call(sequence)
            if window != self._model.sliding_windows[visit.layer]:
                call = replace(call, heads=replace(call.heads, reach=Reach(window or len(sequence), 1)))
            yield (
                call,
                error_scale(visit.block.bypass(sequence), self._wanted[index][row]),
                batch.weights[row],
            )
