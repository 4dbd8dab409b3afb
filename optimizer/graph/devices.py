"""Whether a device is there, and the settings under which programs run on it."""

import platform
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from frostfold.common.errors import UnusableInput

_OPS = ("matmul", "conv", "rnn")
_REDUCED = ("tf32", "bf16")
_get_precision, _set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def is_available(name: str) -> bool:
    device = torch.device(name)
    return device.type == "cpu" or (device.index or 0) < _device_count(device.type)


def require_device(name: str) -> torch.device:
    device = torch.device(name)
    if not is_available(name):
        count, kind = _device_count(device.type), device.type.upper()
        raise UnusableInput(f"Cannot use {name}: torch sees {count} {kind} devices on this machine.")
    return device


def processor_name(name: str) -> str:
    device = torch.device(name)
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return str(capabilities.get("cpu_name") or platform.processor() or platform.machine())


def _device_count(kind: str) -> int:
    accelerator = torch.accelerator.current_accelerator()
    return torch.accelerator.device_count() if accelerator is not None and accelerator.type == kind else 0


def fp32_precisions(device: torch.device) -> tuple[str, ...]:
    """What the caller's settings let the device compute in, inside fp32 products, convs and recurrent layers."""
    return tuple(_get_precision(_backend(device), op) for op in _OPS)


def reduces_precision(device: torch.device) -> bool:
    """On a GPU it does by default, since convs may use TF32."""
    return any(precision in _REDUCED for precision in fp32_precisions(device))


def _backend(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "mkldnn"


class _PrecisionSettings:
    """They are the whole process's, so they go back to what they were when the last thread is done with them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._changed: list[tuple[str, str, str]] = []

    @contextmanager
    def raised(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if reduces_precision(device):
                self._raise(_backend(device))
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._changed and not self._users:
                    _set_precision(*self._changed.pop())

    def _raise(self, backend: str) -> None:
        """From the top down. Torch does not tell whether a setting is inherited, and one that is must stay so."""
        self._set("generic", "all")
        for op in ("all", *_OPS):
            if _get_precision(backend, op) in _REDUCED:
                self._set(backend, op)

    def _set(self, backend: str, op: str) -> None:
        self._changed.append((backend, op, _get_precision(backend, op)))
        _set_precision(backend, op, "ieee")


_settings = _PrecisionSettings()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autograd, none of the caller's autocast, and no TF32 or bf16 inside fp32 products."""
    with _settings.raised(device), callers_precision(device):
        yield


@contextmanager
def callers_precision(device: torch.device) -> Iterator[None]:
    """No autograd and none of the caller's autocast, but TF32 wherever the caller's settings allow it."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def finishing(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    """For timing: a call that returns only when the device has done the work."""

    def finished() -> Any:
        result = call()
        torch.accelerator.synchronize(device)
        return result

    return call if device == "cpu" else finished
