"""Estimate a run. Each stage lists its passes and bytes, and a moment's timing of the device prices them."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.checkpoint.configs import count_parameters
from surgery.common.runtime import Runtime
from surgery.results.estimate import Estimate

MASK_BYTES, SCORE_BYTES = 5, 12  # as bools and as floats; three copies in float32
INTERPRETER_BYTES = 600 * 2**20
DISK_BYTES_A_SECOND = 2**30
BUS_BYTES_A_SECOND = 10**10  # between host and device, from memory that is not pinned


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    in_blocks: int
    head: int  # the parameters of the output layer
    attention_width: int  # of the queries, summed over the layers
    stored_bytes: int = 0
    pair_bytes: int = 0  # in a layer, for each query and key, where transformers builds whole masks or scores

    @classmethod
    def of(cls, model: Architecture) -> Self:
        in_blocks, outside = count_parameters(model)
        parameters, head = in_blocks + outside, model.setting("vocab_size") * model.hidden
        width = model.layers * model.query_heads * model.head_dim
        has_masks = any(shape.sliding_window and not shape.own_masks for shape in model.shapes)
        pair = SCORE_BYTES * model.query_heads if model.attention_kernel == "eager" else 0
        pair += MASK_BYTES if has_masks else 0
        return cls(parameters, in_blocks, head, width, parameters * DTYPE_BYTES[model.dtype], pair)

    def flops(self, tokens: float, length: int = 0, with_head: bool = True) -> float:
        """Of a forward pass, over sequences of that length."""
        return 2 * tokens * (self.in_blocks + (self.head if with_head else 0) + self.attention_width * length)


@dataclass
class Work:
    """Flops count at the rate of a large matrix product, so a stage scales them by what it really reaches."""

    download: int
    disk: int = 0  # at the fullest moment
    device_memory: int = 0
    host_memory: int = 0  # beside a device that is not the CPU
    flops: float = 0
    float32_flops: float = 0  # which 16-bit hardware does not speed up
    disk_traffic: int = 0
    transfers: int = 0  # between the host and the device

    def estimate(self, runtime: Runtime) -> Estimate:
        seconds = self.disk_traffic / DISK_BYTES_A_SECOND + self.transfers / BUS_BYTES_A_SECOND
        for flops, dtype in ((self.flops, runtime.dtype), (self.float32_flops, torch.float32)):
            if flops:
                seconds += flops / replace(runtime, dtype=dtype).flops_a_second()
        on_cpu = runtime.device.type == "cpu"
        memory = INTERPRETER_BYTES + (self.device_memory if on_cpu else self.host_memory)
        on_device, moved = None if on_cpu else self.device_memory, self.transfers or None
        return Estimate(self.download, self.disk, memory, str(runtime.device), on_device, seconds, moved)
