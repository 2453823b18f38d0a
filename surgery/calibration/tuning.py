"""Tune a fit's gains on its KL from the source, still holding one block at a time.

Least squares minimises the error of hidden states, which shrinks whatever it cannot predict and ignores
the effect on the logits. A step goes forward through the blocks, keeping only their inputs, and then
back through them, loading and running each again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from surgery.calibration.activations import Activations
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.blocks import Block
from surgery.calibration.gains import Gains
from surgery.calibration.layerwise import SOURCE
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.writer import rounded
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.inference.head import Head
from surgery.inference.loss import TeacherLogits, summed_loss

MOST_STEPS, STEP_TOKENS = 24, 1024
# The first step's length is RATE x the root of each layer's share of the KL, which bounds its gains' error.
RATE = 0.12
BETAS = 0.8, 0.95
STEEP = 10  # times the median gradient. Steeper gains, such as a sink's, are harmed by a noisy step


def tuning_cost(tokens: int, seq_len: int) -> float:
    """As a share of the pass before it. A token costs about the same in both."""
    return min(MOST_STEPS * STEP_TOKENS / tokens, STEP_TOKENS / seq_len, 1.0)


@dataclass(frozen=True)
class FittedModel:
    """The converted model, as the source's tensors and those that each layer's fit replaced."""

    reader: TensorReader
    loader: BlockLoader
    replaced: Callable[[int], dict[str, Tensor]]
    attention_in_fp32: list[bool]


class GainTuner:
    def __init__(
        self, model: FittedModel, norm: nn.Module, head: Head, activations: Activations, runtime: Runtime
    ) -> None:
        """`norm` and `head` are the source's, and so is the SOURCE stream, from after the last block."""
        self._model, self._norm, self._head = model, norm, head
        self._activations, self._runtime = activations, runtime
        self._layers = range(model.loader.architecture.layers)
        self._gains = Gains(model.loader.architecture, runtime.device)

    def tune(self, text: CalibrationText, kl: float) -> int:
        """Returns the number of steps. A step reads the start of a sequence, whose target is known."""
        length = min(text.seq_len, STEP_TOKENS)
        rows = STEP_TOKENS // length
        crops = [
            (index, (slice(row, row + rows), slice(length)))
            for index in text.indices("fit")
            for row in range(0, len(text.batches[index].tokens), rows)
        ][:MOST_STEPS]
        tokens = [text.batches[index].tokens[crop] for index, crop in crops]
        for step, hidden in enumerate(self._model.loader.embed(self._model.reader, tokens)):
            self._activations["embedded", step] = hidden
        descent, rate = _Descent(), RATE * (max(kl, 0) / len(self._layers)) ** 0.5
        for step in track(range(len(crops)), "Tuning the gains"):
            index, crop = crops[step]
            self._differentiate(
                self._activations.pop(("embedded", step)), self._activations[SOURCE, index][crop]
            )
            descent.step(self._gains.parameters, rate * (1 - step / len(crops)))
        return len(crops)

    def final_states(self, batches: list[Tensor]) -> list[Tensor]:
        """Each sequence's, after the final norm, from the weights as they will be stored."""
        for index, hidden in enumerate(self._model.loader.embed(self._model.reader, batches)):
            self._activations["tuned", index] = hidden
        for layer in self._layers:
            block = self._block(layer, self._read(layer)[0] | self.tensors(layer))
            for index in range(len(batches)):
                self._activations["tuned", index] = block(self._activations["tuned", index])[1]
        weights = {name.rpartition(".")[2]: t.to(self._head.weight) for name, t in self.tensors(None).items()}
        states = (self._activations.pop(("tuned", index)) for index in range(len(batches)))
        return [sequence for batch in states for sequence in functional_call(self._norm, weights, batch)]

    @torch.no_grad()
    def tensors(self, layer: int | None) -> dict[str, Tensor]:
        """All that differs from the source in a block, or with None, outside the blocks."""
        if layer is None:
            family = self._model.reader.architecture.family
            names = [f"{family.base}.{family.final_norm}.{name}" for name in self._final_weights()]
            fitted, replaced = self._model.reader.read_all(names), {}
            changed = dict(zip(names, self._final_weights().values(), strict=True))
        else:
            (fitted, source), replaced = self._read(layer), self._model.replaced(layer)
            changed = self._gains.block(layer, fitted, source)
        return replaced | {name: rounded(name, t.cpu(), fitted[name].dtype) for name, t in changed.items()}

    def _differentiate(self, hidden: Tensor, wanted: Tensor) -> None:
        for layer in self._layers:
            self._activations["block_input", layer] = hidden
            fitted, source = self._read(layer)
            hidden = self._block(layer, fitted | self._gains.block(layer, fitted, source))(hidden)[1]
        goal = TeacherLogits(self._norm(wanted).flatten(0, 1), self._head)
        with torch.enable_grad():
            states = functional_call(self._norm, self._final_weights(), hidden.requires_grad_())
            (summed_loss(states.flatten(0, 1), self._head, goal, torch.float32) / len(goal.hidden)).backward()
            gradient = hidden.grad
            assert gradient is not None
            for layer in reversed(self._layers):
                fitted, source = self._read(layer)
                changed = self._gains.block(layer, fitted, source)
                block = self._block(layer, fitted | {name: t.detach() for name, t in changed.items()})
                prefix = self._model.loader.architecture.block_prefix(layer)
                gradient, *by_weights = block.gradients(
                    self._activations.pop(("block_input", layer)),
                    gradient,
                    [name.removeprefix(prefix) for name in changed],
                )
                torch.autograd.backward(list(changed.values()), [each.float() for each in by_weights])

    def _read(self, layer: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A block's tensors after the fit, and the source's but for its attention."""
        reader = self._model.reader
        attention = reader.architecture.attention_tensors(layer)
        source = reader.read_all(name for name in reader.names(layer) if name not in attention)
        return source | self._model.replaced(layer), source

    def _block(self, layer: int, tensors: dict[str, Tensor]) -> Block:
        return self._model.loader.block(layer, tensors, self._model.attention_in_fp32[layer])

    def _final_weights(self) -> dict[str, Tensor]:
        """The final norm's tuned gain, if it has one."""
        weights = self._norm.named_parameters()
        return {name: self._gains.final_norm(weight) for name, weight in weights if name == "weight"}


class _Descent:
    """Adam, but a gain with a far steeper gradient than most takes a shorter step."""

    def __init__(self) -> None:
        self._steps = 0
        self._mean: Any = 0.0
        self._square: Any = 0.0

    def step(self, parameters: dict[str, Tensor], rate: float) -> None:
        tensors = list(parameters.values())
        gradient = torch.cat([tensor.grad.flatten() for tensor in tensors if tensor.grad is not None])
        for tensor in tensors:
            tensor.grad = None
        if not gradient.isfinite().all():
            return
        self._steps += 1
        self._mean = BETAS[0] * self._mean + (1 - BETAS[0]) * gradient
        self._square = BETAS[1] * self._square + (1 - BETAS[1]) * gradient.square()
        mean, square = (
            m / (1 - beta**self._steps) for m, beta in zip((self._mean, self._square), BETAS, strict=True)
        )
        size = square.sqrt() + 1e-12
        change = rate * mean / size * (STEEP * size.median() / size).clamp(max=1)
        for tensor, part in zip(tensors, change.split([t.numel() for t in tensors]), strict=True):
            tensor -= part.view_as(tensor)
