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
