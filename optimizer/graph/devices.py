"""Whether a device is there, and the settings under which programs run on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from frostfold.common.errors import UnusableInput


def require_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UnusableInput(f"Cannot use {name}: torch sees {torch.cuda.device_count()} CUDA devices on this machine.")
    if device.type not in ("cpu", "cuda") and not str(torch.accelerator.current_accelerator()).startswith(device.type):
        raise UnusableInput(f"Cannot use {name}: this machine has no such device.")
    return device


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autograd, none of the caller's autocast, and no TF32 or bf16 inside fp32 products."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def is_available(device: str) -> bool:
    place = torch.device(device)
    return place.type == "cpu" or (place.type == "cuda" and (place.index or 0) < torch.cuda.device_count())


def finishing(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    """For timing: a call that returns only when the device has done the work."""

    def finished() -> Any:
        result = call()
        torch.cuda.synchronize(device)
        return result

    return call if device == "cpu" else finished
