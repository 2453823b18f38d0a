"""Run a model's own code one block at a time, with only that block's weights in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AttentionInterface

from surgery.architecture import Architecture
from surgery.checkpoint.loading import model_class, model_config
from surgery.checkpoint.reader import TensorReader
from surgery.errors import SurgeryError
from surgery.runtime import Runtime

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is called with, after its hidden states
INTERCEPT = "surgery_intercept"
# Attention whose output moves by more than this in the runtime's dtype runs in fp32 instead.
ROUNDING_TOLERANCE = 0.03


@dataclass(frozen=True)
class AttentionCall:
    """What the model hands to its attention kernel for one window: after RoPE, with the layer's own mask."""

    inputs: Tensor  # [tokens, hidden], which the three were projected from
    query: Tensor  # [query_heads, tokens, head_dim]
    key: Tensor  # [kv_heads, tokens, head_dim]
    value: Tensor  # [kv_heads, tokens, head_dim]
    visible: Tensor | None  # [tokens, tokens]; None is plain causal
    scaling: float
    position_embeddings: tuple[Tensor, Tensor] | None  # cos and sin, [1, tokens, rotated dimensions]


class _Reached(Exception):
    """Ends a forward pass early, with what was wanted from it."""


def _intercept(_: nn.Module, *tensors: Tensor | None, scaling: float, **__: Any) -> None:
    raise _Reached(*tensors, scaling)


AttentionInterface.register(INTERCEPT, _intercept)


class _Recorder(nn.Module):
    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.arguments: Arguments = args, kwargs
        return hidden


class _Replay(nn.Module):
    """Stands in for attention whose output is already known."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return self.output, None


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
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
    """Hidden states stay in fp32; only the matrix products run in the runtime's dtype."""

    def __init__(
        self, module: nn.Module, architecture: Architecture, arguments: dict[int, Arguments], runtime: Runtime
    ) -> None:
        self._module, self._family, self._arguments = module, architecture.family, arguments
        self._runtime = runtime
        self._attention: Any = module.get_submodule(self._family.attention)
        self._attention_output = self._attention.get_submodule(architecture.packing.output)

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states after attention, and after the whole block."""
        with _tapped(self._attention_output) as seen:
            result = self._run(hidden)
        return hidden + seen[1], result

    def attend(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' outputs side by side, and the hidden states after attention."""
        with _tapped(self._attention_output, stop=True) as seen:
            self._run(hidden)
        return seen[0], hidden + seen[1]

    def finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Given the hidden states after attention: the MLP's activations, and the block's result."""
        with (
            _swapped(self._module, self._family.attention, _Replay(attended - hidden)),
            _tapped(self._module.get_submodule(self._family.mlp_output)) as seen,
        ):
            result = self._run(hidden)
        return seen[0], result

    def gradients(self, hidden: Tensor, by_result: Tensor, weights: list[str]) -> tuple[Tensor, ...]:
        """From the gradient by the block's result: those by `hidden` and by each named weight."""
        inputs = [hidden.detach(), *map(self._module.get_parameter, weights)]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return torch.autograd.grad(self._run(inputs[0]), inputs, by_result)

    def attention_output(self, heads: Tensor) -> Tensor:
        with self._runtime.autocast():
            return self._attention_output(heads)

    def attention_inputs(self, hidden: Tensor) -> Tensor:
        return self._module.get_submodule(self._family.attention_norm)(hidden)

    def attention_call(self, window: Tensor) -> AttentionCall:
        try:
            with _swapped(self._attention.config, "_attn_implementation", INTERCEPT):
                self._run(window[None])
        except _Reached as reached:
            query, key, value, mask, scaling = reached.args
        visible = None if mask is None else mask[0, 0]
        inputs, tables = (
            self.attention_inputs(window),
            self._arguments[len(window)][1].get("position_embeddings"),
        )
        return AttentionCall(inputs, query[0], key[0], value[0], visible, scaling, tables)

    def rotary_frequencies(self) -> Tensor:
        """The angle a token of each rotated pair of dimensions. Empty without RoPE."""
        embeddings = self._arguments[max(self._arguments)][1].get("position_embeddings")
        if embeddings is None:
            return torch.zeros(0, device=self._runtime.device)
        cos, sin = (table[0, 1].chunk(2)[0] for table in embeddings)
        return torch.atan2(sin, cos)

    def _run(self, hidden: Tensor) -> Tensor:
        args, kwargs = self._arguments[hidden.shape[1]]
        with self._runtime.autocast():
            return self._module(hidden, *args, **kwargs)


class Skeleton:
    """A model with no weights, which hands out its parts as they are loaded."""

    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        self.architecture, self._runtime = architecture, runtime
        config = model_config(architecture)
        config._attn_implementation = "sdpa"
        with init_empty_weights(include_buffers=False):
            self._base = model_class(architecture)(config).base_model.eval().requires_grad_(False)
        self._blocks = getattr(self._base, architecture.family.blocks)
        self._arguments: list[dict[int, Arguments]] = [{} for _ in self._blocks]

    def embed(self, reader: TensorReader, batches: list[Tensor]) -> Iterator[Tensor]:
        """Yield the first block's input for each batch, and learn each block's mask and positions."""
        family, recorders = self.architecture.family, nn.ModuleList(_Recorder() for _ in self._blocks)
        with (
            _swapped(self._base, family.blocks, recorders),
            _swapped(self._base, family.final_norm, nn.Identity()),
        ):
            shell = deepcopy(self._base)
        shell.load_state_dict(self._read(reader, shell, f"{family.base}."), assign=True)
        shell.to(self._runtime.device, torch.float32)
        for batch in batches:
            batch = batch.to(self._runtime.device)
            shell(batch[:1], use_cache=False)  # one row's arguments broadcast over any batch
            for arguments, recorder in zip(self._arguments, getattr(shell, family.blocks), strict=True):
                arguments.setdefault(batch.shape[1], recorder.arguments)
            yield shell(batch, use_cache=False).last_hidden_state

    def converted(self, architecture: Architecture) -> "Skeleton":
        skeleton = Skeleton(architecture, self._runtime)
        skeleton._arguments = self._arguments
        return skeleton

    def block(self, layer: int, tensors: Mapping[str, Tensor], precise_attention: bool) -> Block:
        """`tensors` go by their full names. With `precise_attention`, attention runs in fp32."""
        module, prefix = deepcopy(self._blocks[layer]), self.architecture.block_prefix(layer)
        attention = self.architecture.attention_prefix(layer)

        def placed(name: str, tensor: Tensor) -> Tensor:
            in_fp32 = tensor.ndim == 1 or (precise_attention and name.startswith(attention))
            return tensor.to(self._runtime.device, torch.float32 if in_fp32 else self._runtime.dtype)

        state = {name.removeprefix(prefix): placed(name, tensor) for name, tensor in tensors.items()}
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise SurgeryError(
                f"{self.architecture.name}: the weights of layer {layer} do not match config.json. "
                f"{str(error).splitlines()[1].strip()}"
            ) from error
        if precise_attention:
            part = module.get_submodule(self.architecture.family.attention)
            part.register_forward_pre_hook(lambda *_: self._set_autocast(False))
            part.register_forward_hook(lambda *_: self._set_autocast(True))
        return Block(
            module.to(self._runtime.device), self.architecture, self._arguments[layer], self._runtime
        )

    def needs_fp32(self, layer: int, tensors: Mapping[str, Tensor], window: Tensor) -> bool:
        """Some models have logits so large that 16 bits leave only noise of them."""
        if self._runtime.dtype == torch.float32:
            return False
        rough, exact = (self.block(layer, tensors, p).attend(window)[0].float() for p in (False, True))
        return not (rough - exact).norm() <= ROUNDING_TOLERANCE * exact.norm()

    def finite(self, hidden: Tensor, layer: int) -> Tensor:
        if not hidden.sum().isfinite():
            raise SurgeryError(
                f"Layer {layer} of {self.architecture.name} gives non-finite activations in "
                f"{self._runtime.dtype_name}. If they stay with --dtype float32, its weights are broken."
            )
        return hidden

    def _set_autocast(self, enabled: bool) -> None:
        torch.set_autocast_enabled(self._runtime.device.type, enabled)

    def final_norm(self, reader: TensorReader) -> nn.Module:
        family = self.architecture.family
        norm = deepcopy(getattr(self._base, family.final_norm))
        norm.load_state_dict(self._read(reader, norm, f"{family.base}.{family.final_norm}."), assign=True)
        return norm.to(self._runtime.device, torch.float32)

    @staticmethod
    def _read(reader: TensorReader, module: nn.Module, prefix: str) -> dict[str, Tensor]:
        return {name: reader.read(prefix + name) for name in module.state_dict()}
