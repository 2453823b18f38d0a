"""Run a model's own code one block at a time, with only that block's weights in memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from surgery.architecture.model import Architecture
from surgery.calibration.call import AttentionCall
from surgery.checkpoint.qkv_layout import pairs_as_halves
from surgery.common.runtime import Runtime

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is called with, after its hidden states
INTERCEPT = "surgery_intercept"


class _Reached(Exception):
    """Ends a forward pass early, and carries the tensors that were captured."""


def _intercept(_: nn.Module, *tensors: Tensor | None, scaling: float, **options: Any) -> None:
    raise _Reached(*tensors, scaling, options.get("softcap"))


AttentionInterface.register(INTERCEPT, _intercept)


class _Replay(nn.Module):
    """Stands in for attention whose output is already known."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return self.output, None


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _tapped(module: nn.Module, stop: bool = False) -> Iterator[list[Tensor]]:
    """Fills the list with the module's input and output. With `stop`, the forward pass ends there."""
    seen: list[Tensor] = []

    def record(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen.extend((args[0], output))
        if stop:
            raise _Reached

    with module.register_forward_hook(record), suppress(*[_Reached] * stop):
        yield seen


class Block:
    """Hidden states stay in fp32; only the matrix products run in the runtime's dtype.

    "Attended" names the last tensor that is linear in O: the hidden states after attention, or O's output
    alone in a family that normalises it.
    """

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture,
        layer: int,
        arguments: dict[int, Arguments],
        runtime: Runtime,
    ) -> None:
        self._module, self._family, self._arguments = module, architecture.family, arguments
        self._runtime = runtime
        self._attention: Any = module.get_submodule(self._family.attention)
        self._attention_output = self._attention.get_submodule(architecture.output_module(layer))

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attended states, and the block's output."""
        with _tapped(self._attention_output) as seen:
            result = self._run(hidden)
        return self.bypass(hidden) + seen[1], result

    def attend(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' outputs side by side, and the attended states."""
        with _tapped(self._attention_output, stop=True) as seen:
            self._run(hidden)
        return seen[0], self.bypass(hidden) + seen[1]

    def bypass(self, hidden: Tensor) -> Tensor:
        """The residual: the part of the attended states that does not come from O."""
        return torch.zeros_like(hidden) if self._family.normed_output else hidden

    def finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of the MLP's output layer, if the family names one, and the block's result."""
        with (
            swapped(self._module, self._family.attention, _Replay(attended - self.bypass(hidden))),
            _tapped(self._module.get_submodule(self._family.mlp_output or "")) as seen,
        ):
            result = self._run(hidden)
        return seen[0].view(*hidden.shape[:2], -1), result

    def gradients(self, hidden: Tensor, by_result: Tensor, weights: list[str]) -> tuple[Tensor, ...]:
        """From the gradient by the block's result: those by `hidden` and by each named weight."""
        inputs = [hidden.detach(), *map(self._module.get_parameter, weights)]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return torch.autograd.grad(self._run(inputs[0]), inputs, by_result)

    def attention_output(self, heads: Tensor) -> Tensor:
        with self._runtime.autocast():
            return self._attention_output(heads)

    def attention_inputs(self, hidden: Tensor) -> Tensor:
        norm = self._family.attention_norm
        return self._module.get_submodule(norm)(hidden) if norm else hidden

    def attention_call(self, sequence: Tensor) -> AttentionCall:
        try:
            with swapped(self._attention.config, "_attn_implementation", INTERCEPT):
                self._run(sequence[None])
        except _Reached as reached:
            query, key, value, mask, passed_scaling, cap = reached.args
        if mask is not None:
            mask = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
        scaling = self._attention.scaling
        if passed_scaling != scaling:  # OPT has scaled its queries already
            query = query * (passed_scaling / scaling)
        inputs, tables = self.attention_inputs(sequence), self._rotary_tables(len(sequence))
        return AttentionCall(inputs, query[0], key[0], value[0], mask, scaling, cap, tables)

    def rotary_frequencies(self) -> Tensor:
        """The rotation per token of each pair of dimensions. Empty without RoPE."""
        embeddings = self._rotary_tables(max(self._arguments))
        if embeddings is None:
            return torch.zeros(0, device=self._runtime.device)
        cos, sin = (table[0, 1].chunk(2)[0] for table in embeddings)
        return torch.atan2(sin, cos)

    def _rotary_tables(self, length: int) -> tuple[Tensor, Tensor] | None:
        """Cos and sin, in the order of dimensions that AttentionWeights uses."""
        tables = self._arguments[length][1].get("position_embeddings")
        if not self._family.interleaved_rotary:
            return tables
        cos, sin = (table[..., pairs_as_halves(table.shape[-1])] for table in tables)  # type: ignore[union-attr]
        return cos, sin

    def _run(self, hidden: Tensor) -> Tensor:
        args, kwargs = self._arguments[hidden.shape[1]]
        with self._runtime.autocast():
            return self._module(hidden, *args, **kwargs)
