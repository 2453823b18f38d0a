"""What a dry run returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    download_bytes: int
    disk_bytes: int  # beside the output, at the fullest moment
    memory_bytes: int
    device: str
    device_memory_bytes: int | None
    seconds: float
    transfer_bytes: int | None = None  # between the host and another device, in a calibration


INTERPRETER_BYTES = 600 * 2**20
DISK_BYTES_A_SECOND = 2**30


def whole_model_estimate(download: int, disk: int, held: int, device: str, seconds: float) -> Estimate:
    """Of a run that holds `held` bytes on its device."""
    on_cpu = device == "cpu"
    return Estimate(
        download, disk, INTERPRETER_BYTES + held * on_cpu, device, None if on_cpu else held, seconds
    )
