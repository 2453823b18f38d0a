"""Where to compute, and in which dtype."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from surgery.common.progress import say
from surgery.common.units import format_bytes
from surgery.common.versions import versions
from surgery.errors import SurgeryError, first_line

WITHOUT_FLOAT64 = ("mps",)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", dtype: str = "auto") -> "Runtime":
        chosen = _best_device() if device == "auto" else _named_device(device)
        if dtype == "auto":
            dtype = "bfloat16" if _has_bf16_hardware(chosen) else "float32"
        if chosen.type == "cuda":  # cuDNN's attention corrupts decoding with few K/V heads (pytorch#193893)
            torch.backends.cuda.enable_cudnn_sdp(False)
        return cls(chosen, getattr(torch, dtype))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def label(self) -> str:
        return f"{self.device.type} in {self.dtype_name}"

    @property
    def solver(self) -> torch.device:
        """Where to solve in float64, which MPS lacks."""
        return torch.device("cpu") if self.device.type in WITHOUT_FLOAT64 else self.device

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    @contextmanager
    def reproducible(self) -> Iterator[None]:
        """By default, CUDA sums scattered values and attention's gradients in another order each time."""
        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(before or self.device.type == "cuda")
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before)

    def clock(self) -> float:
        """Seconds, read once the device has finished its queued work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def flops_a_second(self) -> float:
        """Of a large matrix product, timed once in a process."""
        return _flops_a_second(self)

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available

    def free_memory_of_all(self) -> int:
        """With --device cuda or auto, a model may be spread over every GPU."""
        if self.device.type != "cuda" or self.device.index is not None:
            return self.free_memory()
        return sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count()))

    def total_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[1]
        return psutil.virtual_memory().total

    def described(self) -> dict[str, str]:
        """The hardware, and the versions that a figure depends on."""
        capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        cpu = capabilities.get("cpu_name") or platform.machine()
        hardware = {"CPU": str(cpu), "threads": str(torch.get_num_threads())}
        if self.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self.device)
            hardware = {"GPU": f"{gpu.name}, {format_bytes(gpu.total_memory)}"} | hardware
        return hardware | versions()


class AbsentGpu(Runtime):
    """For an estimate on a machine that has no GPU: one H100, at about half of its peak rates."""

    MEMORY, FLOPS = 80 * 10**9, 4e14

    def flops_a_second(self) -> float:
        return self.FLOPS / (10 if self.dtype == torch.float32 else 1)

    def total_memory(self) -> int:
        return self.MEMORY

    free_memory = free_memory_of_all = total_memory


def runtime_to_estimate(device: str, dtype: str) -> Runtime:
    if device != "cuda" or torch.cuda.is_available():
        return Runtime.choose(device, dtype)
    say("This machine has no GPU, so the estimate is for one H100.")
    return AbsentGpu(torch.device(device), getattr(torch, "bfloat16" if dtype == "auto" else dtype))


@cache
def _flops_a_second(runtime: Runtime) -> float:
    emulated = runtime.dtype != torch.float32 and not _has_bf16_hardware(runtime.device)
    size = 4096 if runtime.device.type != "cpu" else 128 if emulated else 1024
    matrix, seconds = torch.ones(size, size, device=runtime.device, dtype=runtime.dtype), []
    for _ in range(4):
        started = runtime.clock()
        torch.mm(matrix, matrix)
        seconds.append(runtime.clock() - started)
    return 2 * size**3 / min(seconds)


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU or MPS, torch has no error type for it.
    said = "can't allocate memory" in str(error) or "out of memory" in str(error)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise SurgeryError(f"Out of memory. {advice}") from error
        raise


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _named_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).partition(". ")[0]
        raise SurgeryError(f"--device {name} cannot be used here ({reason}). Try --device auto.") from error
    return torch.device(name)


def _has_bf16_hardware(device: torch.device) -> bool:
    """Emulated bf16 can be hundreds of times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
