"""Run a model's own code one block at a time, with only that block's weights in memory."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from surgery.architecture.cache_types import CacheType
from surgery.architecture.model import Architecture
from surgery.architecture.weights import pairs_as_halves
from surgery.common.runtime import Runtime
from surgery.data.marked import Positions
from surgery.inference.call import Attend, AttentionCall, Heads, frequencies_of
from surgery.inference.rounded_cache import rounded_cache
from surgery.modeling.softmax_shape import SINK_LOGITS
from surgery.modeling.window_kernel import Reach

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is called with, after its hidden states
INTERCEPT = "surgery_intercept"
# Past this, an eager kernel or a masked window is too costly, and attention runs in blocks of queries.
LONGEST_DENSE = 2048


class _Reached(Exception):
    """Ends a forward pass early, and carries the tensors that were captured."""


def _intercept(module: Any, *tensors: Any, scaling: float, **options: Any) -> tuple[Tensor, None]:
    sinks = getattr(module, SINK_LOGITS, None)
    return module.intercepted(*tensors[:3], scaling, options.get("softcap"), sinks), None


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

    with module.register_forward_hook(record), suppress(_Reached) if stop else nullcontext():
        yield seen


class Block:
    """Hidden states stay in fp32; only the matrix products run in the runtime's dtype.

    "Attended" names the last tensor that is linear in O: the hidden states after attention, or O's output
    alone in a family that normalises it.
    """

    _positions: Positions | None
    _cache: CacheType | None = None
    _kernel: Attend | None = None

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture,
        layer: int,
        arguments: dict[Positions, Arguments],
        runtime: Runtime,
    ) -> None:
        self._module, self._family, self._arguments = module, architecture.family, arguments
        self._runtime, self._positions = runtime, None
        shape = architecture.shapes[layer]
        window = shape.sliding_window
        self._reach = Reach(window, getattr(shape, "first_tokens", 0)) if window else None
        self._dense = not shape.own_masks and (window or architecture.attention_kernel == "eager")
        self._architecture, self._layer = architecture, layer
        self._attention: Any = module.get_submodule(architecture.attention_module(layer))
        self._cached = [self._attention] if shape.cached_numbers else []
        self._attention_output = self._attention.get_submodule(architecture.output_module(layer))

    def at(self, positions: Positions) -> "Block":
        """The same block, for hidden states at these positions. Otherwise they count from 0."""
        block = copy.copy(self)
        block._positions = positions
        return block

    def rounded(self, cache: CacheType | None) -> "Block":
        """The same block, with what it would cache rounded."""
        block = copy.copy(self)
        block._cache = cache
        return block

    def attending(self, kernel: Attend) -> "Block":
        """The same block, with that in place of its attention kernel."""
        block = copy.copy(self)
        block._kernel = kernel
        return block

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attended states, and the block's output."""
        with _tapped(self._attention_output) as seen:
            result = self.output(hidden)
        return self.bypass(hidden) + seen[1], result

    def attend(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' outputs side by side, and the attended states."""
        with _tapped(self._attention_output, stop=True) as seen:
            self.output(hidden)
        return seen[0], self.bypass(hidden) + seen[1]

    def bypass(self, hidden: Tensor) -> Tensor:
        """The residual: the part of the attended states that does not come from O."""
        # Attended states are in O's units.
        if multiplier := self._architecture.feature("residual_multiplier"):
            return hidden / multiplier
        return torch.zeros_like(hidden) if self._family.normed_output else hidden

    def finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of the MLP's output layer, if the family names one, and the block's result."""
        with (
            swapped(self._module, self._family.attention, _Replay(attended - self.bypass(hidden))),
            _tapped(self._module.get_submodule(self._family.mlp_output or "")) as seen,
        ):
            result = self.output(hidden)
        return seen[0].view(*hidden.shape[:2], -1), result

    def gradients(self, hidden: Tensor, by_result: Tensor, weights: list[str]) -> tuple[Tensor, ...]:
        """From the gradient by the block's result: those by `hidden` and by each named weight."""
        inputs = [hidden.detach(), *map(self._module.get_parameter, weights)]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return torch.autograd.grad(self.output(inputs[0]), inputs, by_result)

    def attention_inputs(self, hidden: Tensor) -> Tensor:
        norm = self._family.attention_norm
        return self._module.get_submodule(norm)(hidden) if norm else hidden

    def with_attention(self, hidden: Tensor, attend: Attend) -> Tensor:
        """The block's output, with `attend` in place of its attention kernel."""
        if not self._architecture.shapes[self._layer].convertible:
            return self._forward(hidden)
        module, tables = self._attention, self._rotary_tables(self._positions or Positions(hidden.shape[1]))

        def intercepted(
            query: Tensor, key: Tensor, value: Tensor, scaling: float, cap: float | None, sinks: Tensor | None
        ) -> Tensor:
            if scaling != module.scaling:  # OPT has scaled its queries already
                query = query * (scaling / module.scaling)
            if self._family.interleaved_rotary:
                order = pairs_as_halves(self._architecture.head_dim, self._architecture.rotated_dim)
                query, key = query[..., order], key[..., order]
            return attend(Heads(query, key, value, module.scaling, cap, self._reach, tables, sinks))

        module.intercepted = intercepted
        try:
            with swapped(module.config, "_attn_implementation", INTERCEPT):
                return self._forward(hidden)
        finally:
            del module.intercepted

    def attention_call(self, sequence: Tensor) -> AttentionCall:
        def stop(heads: Heads) -> Tensor:
            raise _Reached(heads)

        try:
            self.with_attention(sequence[None], stop)
        except _Reached as reached:
            (heads,) = reached.args
        positions = (self._positions or Positions(len(sequence))).ids.to(sequence.device)
        return AttentionCall(heads, self.attention_inputs(sequence), positions)

    def rotary_frequencies(self) -> Tensor:
        """The rotation per token of each pair of dimensions. Empty without RoPE."""
        embeddings = self._rotary_tables(
            max(self._arguments, key=lambda each: (each.length > 1, each.ids[0] == 0, each.span))
        )
        if embeddings is None:
            return torch.zeros(0, device=self._runtime.device)
        return frequencies_of(embeddings)

    def _rotary_tables(self, positions: Positions) -> tuple[Tensor, Tensor] | None:
        """Cos and sin, in the order of dimensions that AttentionWeights uses."""
        tables = self._arguments[positions][1].get("position_embeddings")
        if tables is None or not self._architecture.rotates(self._layer):
            return None

        def as_halves(table: Tensor) -> Tensor:
            table = table[0] if table.ndim == 4 else table  # in text, M-RoPE's axes are all the same
            if self._family.rotary_table == "pairs":
                return table[..., pairs_as_halves(table.shape[-1])]
            return table.repeat(1, 1, 2) if self._family.rotary_table == "once" else table

        return as_halves(tables[0]), as_halves(tables[1])

    def output(self, hidden: Tensor) -> Tensor:
        if self._kernel:
            return self.with_attention(hidden, self._kernel)
        if self._dense and hidden.shape[1] > LONGEST_DENSE and hasattr(self._attention, "config"):
            return self.with_attention(hidden, Heads.attended)
        return self._forward(hidden)

    def _forward(self, hidden: Tensor) -> Tensor:
        args, kwargs = self._arguments[self._positions or Positions(hidden.shape[1])]
        with self._runtime.autocast(), rounded_cache(self._cached, self._cache):
            return self._module(hidden, *args, **kwargs)
