"""Fit one linear layer to what the softmax layer added. docs/methods/linear.md says why."""

import math
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from transformers import Cache

from surgery.architecture.weights import AttentionWeights
from surgery.common.runtime import Runtime
from surgery.methods.layer import Example, Examples
from surgery.methods.linear.start import starting_weights
from surgery.methods.regression import Regression, rms
from surgery.methods.statistics import Moments
from surgery.modeling.linear_attention import LinearAttention
from surgery.modeling.linear_shape import LinearShape
from surgery.results.calibration import Step

EPOCHS = 2
STEP_TOKENS = 512
BETAS = 0.8, 0.95
WARM_UP_SHARE = 0.03
# Half-way whitening learns faster than none or all of it. The damping is a share of the mean eigenvalue.
WHITENING_POWER, WHITENING_DAMPING = 0.25, 0.1
OUTPUT_DAMPING = 0.3
SOLVED_TOKENS_A_FEATURE = 8
# Peak steps: of a projection as a share of weights that give unit outputs, of O as a share of its own RMS.
INPUT_RATE, OUTPUT_RATE, VECTOR_RATE = 0.06, 0.06, 0.015


def fit_linear(
    source: AttentionWeights,
    examples: Examples,
    shape: LinearShape,
    runtime: Runtime,
    generator: torch.Generator,
) -> tuple[dict[str, Tensor], Step]:
    """The layer's fp32 tensors, and what gradient descent did for them on held-out text."""
    inputs = Moments.of(example.inputs.flatten(0, 1) for example in examples.of("fit"))
    moment = inputs.covariance + inputs.mean.outer(inputs.mean)
    # Directions that the text never excites keep a little variance, so that no weight grows without bound.
    moment.diagonal().add_(1e-4 * moment.diagonal().mean() + 1e-8)
    spread, axes = (t.to(moment) for t in torch.linalg.eigh(moment.to(runtime.solver).double()))
    constant = axes @ (inputs.mean @ axes / (spread + 1e-3 * spread.mean()))
    start = starting_weights(source, shape, moment, constant, generator)

    gains = (spread + WHITENING_DAMPING * spread.mean()) ** -WHITENING_POWER
    gains *= (spread * gains.square()).mean().rsqrt()
    layer = _WhitenedLayer(start, shape, axes, gains, runtime)
    layer.solve_output(examples)
    start, before = layer.tensors(), layer.held_out_error(examples)
    layer.descend(examples, generator)
    after = layer.held_out_error(examples)
    after = after if math.isfinite(after) else before  # JSON has no NaN
    step = Step("descent", WHITENING_DAMPING, 1.0, before, after, kept=after < before)
    return layer.tensors() if step.kept else start, step


class _WhitenedLayer:
    """Trains on whitened inputs, since a few directions of a hidden state would dominate Adam's steps."""

    def __init__(
        self, tensors: dict[str, Tensor], shape: LinearShape, axes: Tensor, gains: Tensor, runtime: Runtime
    ) -> None:
        self._runtime, self._whitening = runtime, (axes * gains) @ axes.T
        with torch.device("meta"):
            self._module = LinearAttention(len(axes), 0, shape)
        self._module.load_state_dict(_reading(tensors, (axes / gains) @ axes.T), assign=True)

    def tensors(self) -> dict[str, Tensor]:
        return _reading(self._module.state_dict(), self._whitening)

    def held_out_error(self, examples: Examples) -> float:
        errors = [example.squared_error(self._run(example)) for example in examples.of("held_out")]
        return rms(torch.stack(errors))

    def solve_output(self, examples: Examples) -> None:
        output, runtime = self._module.o_proj, self._runtime
        regression = Regression(output.in_features, output.out_features, runtime.device, runtime.dtype)
        features: list[Tensor] = []
        wanted = SOLVED_TOKENS_A_FEATURE * output.in_features // examples.tokens(0) + 1
        with output.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            for example in islice(examples.of("fit"), wanted):
                self._run(example)
                regression.add(*(t.flatten(0, 1) for t in (features.pop(), example.wanted, example.scale)))
        (solution,) = regression.solve([OUTPUT_DAMPING], output.bias is not None)
        output.weight.copy_(solution.weight)
        if output.bias is not None:
            output.bias.copy_(solution.bias)

    def descend(self, examples: Examples, generator: torch.Generator) -> None:
        module, batches = self._module, examples.indices("fit", "prefix")
        total = EPOCHS * sum(map(examples.tokens, batches))
        groups = [
            {"params": [weight], "peak": self._peak(name)} for name, weight in module.named_parameters()
        ]
        adam, done = torch.optim.Adam(groups, betas=BETAS, eps=1e-12, fused=True), 0
        for _ in range(EPOCHS):
            for place in torch.randperm(len(batches), generator=generator).tolist():
                for piece, cache in _pieces(examples.make(batches[place])):
                    warmed = min(1, (done + piece.scale.numel()) / (WARM_UP_SHARE * total))
                    for group in adam.param_groups:
                        group["lr"] = group["peak"] * warmed * (1 - done / total)
                    with torch.enable_grad():
                        # The logarithm keeps one piece from outweighing the others.
                        piece.squared_error(self._run(piece, cache)).add(1e-12).log().backward()
                    adam.step()
                    adam.zero_grad()
                    done += piece.scale.numel()

    def _peak(self, name: str) -> float:
        if name.startswith("o_proj"):
            return OUTPUT_RATE * self._module.o_proj.weight.square().mean().sqrt().item()
        return INPUT_RATE * len(self._whitening) ** -0.5 if _reads_inputs(name) else VECTOR_RATE

    def _run(self, example: Example, cache: Cache | None = None) -> Tensor:
        inputs = example.inputs @ self._whitening
        with self._runtime.autocast():
            return self._module(inputs, cache=cache)[0]


def _pieces(example: Example) -> Iterator[tuple[Example, Cache]]:
    """One step's tokens each. The state carries on through a long sequence, but the gradient is cut."""
    sequences, length = example.scale.shape
    rows = max(1, STEP_TOKENS // length)
    for row in range(0, sequences, rows):
        cache = Cache(layers=[])
        for start in range(0, length, STEP_TOKENS):
            yield example[row : row + rows, start : start + STEP_TOKENS], cache
            (kept,) = cache.layers
            kept.advance(0, kept.matrices.detach(), None if kept.recent is None else kept.recent.detach())


def _reads_inputs(name: str) -> bool:
    return name.endswith("_proj.weight") and not name.startswith("o_proj")


def _reading(tensors: dict[str, Tensor], change: Tensor) -> dict[str, Tensor]:
    return {name: t @ change if _reads_inputs(name) else t.clone() for name, t in tensors.items()}
