"""Build one block of a model at a time, from tensors that the caller has read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from surgery.architecture.cache_types import CacheType
from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import model_class, model_config
from surgery.checkpoint.experts import stacked
from surgery.common.runtime import Runtime
from surgery.data.marked import Positions
from surgery.errors import SurgeryError
from surgery.inference.blocks import Arguments, Block, swapped

# Attention whose output moves by more than this in the runtime's dtype runs in fp32 instead.
ROUNDING_TOLERANCE = 0.03

Read = Callable[[str], Tensor]  # a checkpoint's tensor, by its full name


class _Recorder(nn.Module):
    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.arguments: Arguments = args, kwargs
        return hidden


class BlockLoader:
    def __init__(self, architecture: Architecture, runtime: Runtime, cache: CacheType | None = None) -> None:
        self.architecture, self._runtime, self._cache = architecture, runtime, cache
        with init_empty_weights(include_buffers=False):
            model = model_class(architecture)(model_config(architecture))
        self._base = model.get_submodule(architecture.family.base).eval().requires_grad_(False)
        self._blocks = getattr(self._base, architecture.family.blocks)
        self._arguments: list[dict[Positions, Arguments]] = [{} for _ in self._blocks]

    def embed(self, read: Read, batches: Iterable[tuple[Tensor, Positions]]) -> Iterator[Tensor]:
        """Yield the first block's input for each batch, and record each block's mask and positions."""
        family, recorders = self.architecture.family, nn.ModuleList(_Recorder() for _ in self._blocks)
        with (
            swapped(self._base, family.blocks, recorders),
            swapped(self._base, family.final_norm, nn.Identity()),
        ):
            shell = deepcopy(self._base)
        shell.load_state_dict(_state_of(shell, f"{family.base}.", read), assign=True)
        shell.to(self._runtime.device, torch.float32)
        for tokens, positions in batches:
            tokens = tokens.to(self._runtime.device)
            # Without a mask, transformers would take each gap for the start of a packed sequence.
            gaps = {
                "position_ids": positions.ids[None].to(tokens),
                "attention_mask": torch.ones_like(tokens[:1]),
            }
            run = partial(shell, use_cache=False, **gaps if positions.gaps else {})
            hidden = run(tokens[:1]).last_hidden_state  # one row's arguments broadcast over any batch
            for arguments, recorder in zip(self._arguments, getattr(shell, family.blocks), strict=True):
                arguments.setdefault(positions, recorder.arguments)
            if positions.gaps:
                yield torch.cat([hidden, *(run(row).last_hidden_state for row in tokens[1:, None])])
            else:
                yield hidden if len(tokens) == 1 else run(tokens).last_hidden_state

    def converted(self, architecture: Architecture, cache: CacheType | None = None) -> "BlockLoader":
        loader = BlockLoader(architecture, self._runtime, cache)
        loader._arguments = self._arguments
        return loader

    def block(self, layer: int, tensors: Mapping[str, Tensor], precise_attention: bool) -> Block:
        """`tensors` go by their full names. With `precise_attention`, attention runs in fp32."""
        module, prefix = deepcopy(self._blocks[layer]), self.architecture.block_prefix(layer)
        attention = self.architecture.attention_prefix(layer)

        def placed(name: str, tensor: Tensor) -> Tensor:
            in_fp32 = tensor.ndim == 1 or (precise_attention and name.startswith(attention))
            return tensor.to(self._runtime.device, torch.float32 if in_fp32 else self._runtime.dtype)

        state = {name.removeprefix(prefix): placed(name, tensor) for name, tensor in tensors.items()}
        try:
            module.load_state_dict(stacked(state, self.architecture.family.experts), assign=True)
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
            module.to(self._runtime.device), self.architecture, layer, self._arguments[layer], self._runtime
        ).rounded(self._cache)

    def needs_fp32(
        self, layer: int, tensors: Mapping[str, Tensor], sequence: Tensor, positions: Positions
    ) -> bool:
        """Some models have attention logits too large for 16 bits to resolve."""
        if self._runtime.dtype == torch.float32 or not self.architecture.shapes[layer].convertible:
            return False
        rough, exact = (
            self.block(layer, tensors, p).at(positions).attend(sequence)[0].float() for p in (False, True)
        )
        return not (rough - exact).norm() <= ROUNDING_TOLERANCE * exact.norm()

    def _set_autocast(self, enabled: bool) -> None:
        torch.set_autocast_enabled(self._runtime.device.type, enabled)

    def final_norm(self, read: Read) -> nn.Module:
        family = self.architecture.family
        norm = deepcopy(getattr(self._base, family.final_norm))
        norm.load_state_dict(_state_of(norm, f"{family.base}.{family.final_norm}.", read), assign=True)
        return norm.to(self._runtime.device, torch.float32)


def _state_of(module: nn.Module, prefix: str, read: Read) -> dict[str, Tensor]:
    return {name: read(prefix + name) for name in module.state_dict()}
