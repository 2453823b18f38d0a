"""The processes of a run: one, or those of `accelerate launch`, replicated (DDP) or sharded (FSDP2)."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from surgery.common.progress import silence
from surgery.common.runtime import Runtime
from surgery.data.rows import Omissions
from surgery.errors import SurgeryError
from surgery.training.plan import TrainingJob, launched_processes

Value = TypeVar("Value")

# The others wait while the first process writes text or saves.
PATIENCE = timedelta(hours=4)


class Distributed:
    def __init__(self, accelerator: Accelerator, runtime: Runtime, sharded: bool) -> None:
        self.accelerator, self.runtime, self.sharded = accelerator, runtime, sharded
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.is_main = self.rank == 0
        self._mesh = init_device_mesh(runtime.device.type, (self.size,)) if sharded else None

    @classmethod
    @contextmanager
    def join(cls, job: TrainingJob) -> Iterator["Distributed"]:
        runtime, several = Runtime.choose(job.settings.device, job.settings.dtype), launched_processes() > 1
        sharded = sharding_wanted(runtime)
        accelerator = Accelerator(
            cpu=several and runtime.device.type == "cpu",
            device_placement=False,
            log_with=job.settings.tracker,
            project_dir=f"{job.output.path}-logs" if job.settings.tracker else None,
            kwargs_handlers=[
                InitProcessGroupKwargs(backend=None, timeout=PATIENCE),
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
            ],
        )
        if accelerator.num_processes != launched_processes():
            raise SurgeryError(
                f"WORLD_SIZE is {launched_processes()}, but accelerate sees {accelerator.num_processes} "
                "process(es). Start the run with `accelerate launch`, or unset WORLD_SIZE."
            )
        if sharded:
            # A launch turns it on, and transformers may then leave the other processes' weights empty.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        if several and runtime.device.type != "cpu":
            runtime = replace(runtime, device=accelerator.device)
        if not accelerator.is_main_process:
            silence()
        try:
            yield cls(accelerator, runtime, sharded and several)
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()

    def from_main(self, compute: Callable[[], Value]) -> Value:
        return broadcast_object_list([compute() if self.is_main else None])[0]

    def share(
        self, encode: Callable[[list[Any]], tuple[list[Any], Omissions]], items: list[Any]
    ) -> tuple[list[Any], Omissions]:
        """Each process encodes its share of the items, and all get the whole result."""
        mine = items[self.rank * len(items) // self.size : (self.rank + 1) * len(items) // self.size]
        try:
            outcome: Any = encode(mine)
        except SurgeryError as error:  # the others would otherwise wait for this process
            outcome = error
        encoded, omitted = [], Omissions()
        for each in gather_object([outcome]):
            if isinstance(each, SurgeryError):
                raise each
            encoded += each[0]
            omitted.merge(each[1])
        return encoded, omitted

    def summed(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor, "sum")

    def shard(self, module: nn.Module) -> None:
        """Move what is not yet sharded in `module` to the device, a slice for each process."""
        policy = MixedPrecisionPolicy(param_dtype=self.runtime.dtype, reduce_dtype=torch.float32)
        fully_shard(module, mesh=self._mesh, mp_policy=policy, reshard_after_forward=True)

    def replicate(self, module: nn.Module) -> nn.Module:
        return module if self.sharded or self.size == 1 else self.accelerator.prepare_model(module)

    def accumulating(self, module: nn.Module, last: bool) -> AbstractContextManager[None]:
        """DDP exchanges gradients once a step. FSDP does so each time, or it would hold them whole."""
        return nullcontext() if last or self.sharded else self.accelerator.no_sync(module)

    def gathered(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Whole, one at a time, on the first process. All must iterate, though the others get nothing."""
        for name, tensor in tensors:
            tensor = whole(tensor)
            if self.is_main:
                yield name, tensor.cpu()


def sharding_wanted(runtime: Runtime) -> bool:
    """Refuses a launch config that would otherwise be ignored in silence."""
    for variable in (
        "ACCELERATE_USE_DEEPSPEED",
        "ACCELERATE_USE_MEGATRON_LM",
        "ACCELERATE_USE_PARALLELISM_CONFIG",
        "FSDP_OFFLOAD_PARAMS",
    ):
        if parse_flag_from_env(variable):
            raise SurgeryError(f"The launch config sets {variable}. Use plain DDP, or FSDP2 with no offload.")
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return False
    if runtime.device.type != "cuda":
        raise SurgeryError(
            f"The launch config asks for FSDP, which needs GPUs, and the device is {runtime.device}. "
            "Launch without FSDP."
        )
    if os.environ.get("FSDP_VERSION") != "2":
        raise SurgeryError("The launch config asks for FSDP1. Set fsdp_version: 2 in it.")
    return True


def whole(tensor: Tensor) -> Tensor:
    """Detached. If it is sharded, every process must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    tensor = tensor.to(parameter.device)
    if not isinstance(parameter, DTensor):
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
