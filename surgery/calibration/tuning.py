"""Distil a fit from its source, still holding one block at a time. Gains and converted attention move.

Least squares minimises the error of hidden states, which shrinks whatever it cannot predict and ignores
the effect on the logits. A step goes forward through the blocks, keeping only their inputs, and then
back through them, loading and running each again.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from surgery.calibration.gains import Gains
from surgery.calibration.offsets import Offsets
from surgery.checkpoint.writer import rounded
from surgery.common.progress import track
from surgery.inference.blocks import Block
from surgery.inference.head import Head
from surgery.inference.loss import TeacherLogits, summed_loss
from surgery.inference.runner import Back, BlockRunner, Stream, Visit
from surgery.text.batches import Batch, CalibrationText

STEP_TOKENS, WARM_UP_STEPS = 1024, 3
# The first step's length is RATE x the root of each layer's share of the KL, which bounds its gains' error.
RATE = 0.12
BETAS = 0.8, 0.95
STEEP = 10  # times the median gradient. Steeper gains, such as a sink's, are harmed by a noisy step

Shares = tuple[float, float]  # of what was learnt: of the gains, and of the offsets
# So few steps are noisy, most of all for the many offsets. Half a change has a quarter of the noise's harm.
SHARES: tuple[Shares, ...] = (1, 1), (0.5, 0.5), (1, 0.5), (1, 0)


def tuning_cost(seq_len: int) -> float:
    """As a share of the pass before it. A token costs about the same in both."""
    return min(STEP_TOKENS / seq_len, 0.7)


class Tuner:
    def __init__(
        self,
        runner: BlockRunner,
        replaced: Callable[[int], dict[str, Tensor]],
        norm: nn.Module,
        head: Head,
        kl: float,
    ) -> None:
        """`runner` builds the converted model's blocks, and `replaced` gives the tensors of a layer's fit."""
        self._runner, self._replaced, self._norm, self._head = runner, replaced, norm, head
        source, model = runner.reader.architecture, runner.loader.architecture
        changed = [layer for layer, shape in enumerate(model.shapes) if shape != source.shapes[layer]]
        self._gains = Gains(model, runner.runtime.device)
        self._kept = 1.0  # of the gains
        self._offsets = Offsets(model, changed, runner.activations, kl)
        self._rate = RATE * (max(kl, 0) / model.layers) ** 0.5
        self._resident: dict[
            int, tuple[dict[str, Tensor], dict[str, Tensor]]
        ] = {}  # while the device has room

    def tune(self, text: CalibrationText, source: Stream, deadline: float = math.inf) -> int:
        """Returns the number of steps: one pass, or as many as end by `deadline`.

        A step reads the start of a sequence. `source` has the source's states on it, after the last block.
        """
        crops = []
        for index in text.indices("fit"):
            sequences, length = text.batches[index].tokens.shape
            count = max(1, STEP_TOKENS // length)
            crops += [(index, slice(row, row + count)) for row in range(0, sequences, count)]
        batches = [text.batches[index].cropped(rows, STEP_TOKENS) for index, rows in crops]
        embedded = self._runner.embed("embedded", batches)
        descent, started = _Descent(), time.perf_counter()
        for step in track(range(len(crops)), "Distilling"):
            done = max(step / len(crops), (time.perf_counter() - started) / max(deadline - started, 1e-9))
            if done >= 1:
                return step
            (index, rows), share = crops[step], min(1, (step + 1) / WARM_UP_STEPS) * (1 - done)
            stream = Stream("tuned", [batches[step].positions], embedded.activations).fill(
                [embedded.pop(step)]
            )
            self._differentiate(batches[step], stream, source[index][rows, :STEP_TOKENS], share)
            descent.step(self._gains.parameters, self._rate * (1 - done))
        return len(crops)

    @property
    def shares(self) -> tuple[Shares, ...]:
        """Those that are worth scoring."""
        return SHARES if self._offsets.move else SHARES[:2]

    def keep(self, shares: Shares) -> None:
        for parameter in self._gains.parameters.values():
            parameter.detach().mul_(shares[0] / self._kept)
        self._kept, self._offsets.share = shares

    @torch.no_grad()
    def final_states(self, batches: list[Batch]) -> list[Tensor]:
        """Each batch's, after the final norm, from the weights as they will be stored."""

        def as_stored(visit: Visit) -> Block:
            fitted, changed = self._tuned(visit.layer)
            return self._block(visit, fitted | _as_stored(changed, fitted))

        stream = self._runner.forward(self._runner.embed("tuned", batches), as_stored)
        weights = {name.rpartition(".")[2]: t.to(self._head.weight) for name, t in self.tensors(None).items()}
        return [functional_call(self._norm, weights, states) for states in stream.drain()]

    def _changed(
        self, layer: int, fitted: dict[str, Tensor], source: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The tensors that offsets have moved, and those that gains then scale."""
        moved = self._offsets.added(fitted)
        return moved, self._gains.block(layer, fitted | moved, source)

    @torch.no_grad()
    def tensors(self, layer: int | None) -> dict[str, Tensor]:
        """All that differs from the source in a block, or with None, outside the blocks."""
        if layer is None:
            family = self._runner.reader.architecture.family
            names = [f"{family.base}.{family.final_norm}.{name}" for name in self._final_weights()]
            fitted, replaced = self._runner.reader.read_all(names), {}
            changed = dict(zip(names, self._final_weights().values(), strict=True))
        else:
            (fitted, changed), replaced = self._tuned(layer), self._replaced(layer)
        return replaced | {name: t.cpu() for name, t in _as_stored(changed, fitted).items()}

    def _differentiate(self, batch: Batch, stream: Stream, wanted: Tensor, share_of_peak: float) -> None:
        """Leaves the gains' gradients, and steps the offsets."""

        def tuned(visit: Visit) -> Block:
            fitted, changed = self._tuned(visit.layer)
            return self._block(visit, fitted | changed)

        def step(visit: Visit, back: Back) -> None:
            fitted, source = self._read(visit.layer)
            with torch.enable_grad():
                moved, scaled = self._changed(visit.layer, fitted, source)
                block = self._block(visit, fitted | moved | {name: t.detach() for name, t in scaled.items()})
                gradients = back(block, list(dict.fromkeys([*scaled, *self._offsets.among(fitted)])))
                torch.autograd.backward(list(scaled.values()), [gradients[name].float() for name in scaled])
            for name in self._offsets.among(gradients):
                self._offsets.step(name, fitted[name], gradients[name], share_of_peak)

        hidden = self._runner.forward(stream, tuned, keeps_inputs=True).pop(0)
        weights = batch.weights.flatten().to(hidden)
        goal = TeacherLogits(self._norm(wanted).flatten(0, 1), self._head, weights / weights.sum())
        with torch.enable_grad():
            states = functional_call(self._norm, self._final_weights(), hidden.requires_grad_())
            summed_loss(states.flatten(0, 1), self._head, goal, torch.float32).backward()
        assert hidden.grad is not None
        self._runner.backward(stream, hidden.grad, step)

    def _block(self, visit: Visit, tensors: dict[str, Tensor]) -> Block:
        return self._runner.loader.block(visit.layer, tensors, visit.precise)

    def _read(self, layer: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A block's tensors after the fit, and the source's but for its attention."""
        if layer in self._resident:
            return self._resident[layer]
        reader = self._runner.reader
        attention = reader.architecture.attention_tensors(layer)
        source = reader.read_all(name for name in reader.names(layer) if name not in attention)
        replaced = self._replaced(layer)
        if not self._runner.activations.reserve(
            sum(t.nbytes for t in (*source.values(), *replaced.values()))
        ):
            return source | replaced, source
        source, replaced = (
            {n: t.to(self._runner.runtime.device) for n, t in each.items()} for each in (source, replaced)
        )
        return self._resident.setdefault(layer, (source | replaced, source))

    def _tuned(self, layer: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A block's tensors after the fit, and the new values of those that distilling has changed."""
        fitted, source = self._read(layer)
        moved, scaled = self._changed(layer, fitted, source)
        return fitted, moved | scaled

    def _final_weights(self) -> dict[str, Tensor]:
        """The final norm's tuned gain, if it has one."""
        weights = self._norm.named_parameters()
        return {name: self._gains.final_norm(weight) for name, weight in weights if name == "weight"}


def _as_stored(changed: dict[str, Tensor], fitted: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: rounded(name, tensor, fitted[name].dtype) for name, tensor in changed.items()}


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
