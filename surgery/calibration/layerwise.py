"""The pass: load a block, observe it, replace its attention, refit, propagate.

Two streams of hidden states go through the layers, the source's and the converted model's. Each refit aims
the converted stream at the source's, so that a layer also cancels what it can of the error before it.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from surgery.architecture import Architecture
from surgery.attention import AttentionWeights
from surgery.calibration.activations import Activations
from surgery.calibration.blocks import Block, Skeleton
from surgery.calibration.refit import Projection, Refitter, error_scale, rms
from surgery.calibration.report import LayerReport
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
        self._refitter = Refitter(activations, text, runtime)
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
            heads, attended = block.attend(streams[CONVERTED, index])
            return heads, self._finite(attended, layer)

        def finish(index: int) -> tuple[Tensor, Tensor]:
            neurons, result = block.finish(streams[CONVERTED, index], streams.pop(("attended", index)))
            return neurons, self._finite(result, layer)

        output = Projection(f"{architecture.attention_prefix(layer)}o_proj", tensors, transposed=False)
        mlp = Projection(
            architecture.block_prefix(layer) + architecture.family.mlp_output,
            tensors,
            architecture.family.packing.transposed,
        )
        steps = []
        for name, projection, run, goal, stream in (
            ("attention_output", output, attend, "source_attended", "attended"),
            ("mlp_output", mlp, finish, SOURCE, CONVERTED),
        ):
            refitted, step = self._refitter.refit(name, projection, run, goal, stream)
            steps.append(step)
            new |= refitted
        errors = self._refitter.held_out_errors(SOURCE, lambda index: streams[CONVERTED, index])
        return new, LayerReport(layer, rms(errors), rms(errors.max()), steps, head_groups, precise)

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
            observer.add(block.attention_call(window), error_scale(window, goal), generator)
        return observer.statistics()

    def _finite(self, hidden: Tensor, layer: int) -> Tensor:
        if not hidden.sum().isfinite():
            raise SurgeryError(
                f"Layer {layer} of {self._reader.name} gives non-finite activations in "
                f"{self._runtime.dtype_name}. If they stay with --dtype float32, its weights are broken."
            )
        return hidden
