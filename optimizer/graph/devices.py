"""Whether a device is there, and the settings under which programs run on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from frostfold.common.errors import UnusableInput


def is_available(name: str) -> bool:
    device = torch.device(name)
    return device.type == "cpu" or (device.index or 0) < _device_count(device.type)


def require_device(name: str) -> torch.device:
    device = torch.device(name)
    if not is_available(name):
        count, kind = _device_count(device.type), device.type.upper()
        raise UnusableInput(f"Cannot use {name}: torch sees {count} {kind} devices on this machine.")
    return device


def _device_count(kind: str) -> int:
    accelerator = torch.accelerator.current_accelerator()
    return torch.accelerator.device_count() if accelerator is not None and accelerator.type == kind else 0


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autograd, none of the caller's autocast, and no TF32 or bf16 inside fp32 products."""
    backends: Any = torch.backends
    settings = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    # These are the whole process's, and `torch.export` raises while cuDNN's differ from its older flag.
    if device.type == "cuda":
        settings += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    reduced = [(each, each.fp32_precision) for each in settings if each.fp32_precision not in ("ieee", "none")]
    try:
        for setting, _ in reduced:
            setting.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for setting, precision in reduced:
            # A setting that was inherited from its backend's goes back to inheriting.
            setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision


def finishing(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    """For timing: a call that returns only when the device has done the work."""

    def finished() -> Any:
        result = call()
        torch.accelerator.synchronize(device)
        return result

    return call if device == "cpu" else finished
