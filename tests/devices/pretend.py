"""The device `pretend`. It refuses what CUDA refuses, and counts the bytes that cross to it and back.

Registering it changes the whole process, so `make test-pretend` runs these tests by themselves.
"""

import contextlib
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAME = "pretend"
aten = torch.ops.aten
TRANSFERS = aten._to_copy, aten.copy_, aten.to, aten._has_compatible_shallow_copy_type
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
ONLY_ON_THE_CPU = aten.convolution, aten.convolution_backward  # these choose their kernel by device


def register(library):
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(NAME)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "_is_in_bad_fork": False,
        "get_amp_supported_dtype": [torch.bfloat16, torch.float16],
        "get_rng_state": torch.get_rng_state(),
        "device": contextlib.nullcontext(),
    } | dict.fromkeys(["manual_seed_all", "set_rng_state", "empty_cache", "synchronize"])
    for name, answer in answers.items():
        setattr(module, name, lambda *_, answer=answer, **__: answer)
    torch._register_device_module(NAME, module)


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _moved(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


class Rules(TorchDispatchMode):
    """With `float64` off, it is as MPS."""

    def __init__(self, float64=True):
        super().__init__()
        self.float64, self.moved_bytes, self.operations = float64, 0, 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        indexed_there = packet in INDEXING and not args[0].is_cpu  # its indices may then be anywhere
        given = _tensors(args[:1] + args[2:] if indexed_there else args, kwargs)
        there = [each for each in given if each.device.type == NAME]
        if there and packet not in TRANSFERS and any(each.is_cpu and each.ndim for each in given):
            raise RuntimeError(f"{op} was given tensors on two devices")
        if packet is aten._has_compatible_shallow_copy_type:
            return True
        if there and packet in ONLY_ON_THE_CPU:
            result = op(*(_moved(each, "cpu") for each in args))
            return (
                tuple(_moved(each, NAME) for each in result) if isinstance(result, tuple) else result.to(NAME)
            )
        if there and packet is aten.histc:  # CUDA's takes integers
            return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)

        result = op(*args, **kwargs)
        made = [each for each in _tensors(result) if each.device.type == NAME]
        if made and kwargs.get("generator") is not None:
            raise RuntimeError(f"{op} was given the CPU's generator")
        if not self.float64 and any(each.dtype in (torch.float64, torch.complex128) for each in made):
            raise TypeError(f"{op} made float64")
        if packet in TRANSFERS and len({each.device.type for each in (*given, result)} - {"meta"}) > 1:
            self.moved_bytes += min(each.nbytes for each in (*given, result))  # a cast happens at either end
        self.operations += bool(made)
        return result
