"""What an export will cost, from the config and a moment's timing of the device."""

from dataclasses import replace

import torch

from surgery.architecture.model import DTYPE_BYTES
from surgery.checkpoint.loading import count_parameters
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.exporting.check import checked_length
from surgery.results.estimate import DISK_BYTES_A_SECOND, Estimate, whole_model_estimate


def estimate_export(source: Source, copies: int, runtime: Runtime) -> Estimate:
    """`copies` of the weights are on disk at the fullest moment."""
    model = source.architecture
    parameters = sum(count_parameters(model))
    disk = copies * parameters * DTYPE_BYTES[model.dtype]
    seconds, held = disk / DISK_BYTES_A_SECOND, 0
    if model.bundled:  # the check runs both models, in two dtypes, one at a time
        held, tokens = 4 * parameters, checked_length(model)
        seconds += 4 * (
            held / DISK_BYTES_A_SECOND
            + 2 * parameters * tokens / replace(runtime, dtype=torch.float32).flops_a_second()
        )
    return whole_model_estimate(source.download_bytes(), disk, held, str(runtime.device), seconds)
