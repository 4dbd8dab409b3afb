"""Fake tensors that cost no import. Setting up torch's `FakeTensorMode` imports dynamo, which loading never needs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_SETTING_UP = threading.RLock()


class DeferredFakeMode(FakeTensorMode):
    """Sets itself up when the first op runs on one of its tensors. Reading their sizes, dtype or device does not."""

    # All that a new `FakeTensor` asks its mode, at torch's defaults.
    allow_meta = True
    _allow_unsafe_data_ptr_access = True

    def __init__(self, shape_env: Any = None) -> None:
        """A program with symbolic sizes passes the `ShapeEnv` that they belong to."""
        self._given_shape_env = shape_env
        self._is_set_up = False

    def __getattr__(self, name: str) -> Any:
        with _SETTING_UP:
            if not self._is_set_up:
                self._is_set_up = True
                shape_env = self._given_shape_env or new_shape_env()
                super().__init__(allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env)
        return object.__getattribute__(self, name)


def new_shape_env() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # imports sympy

    return ShapeEnv(assume_static_by_default=True)


def fake_tensor(
    mode: FakeTensorMode, sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> FakeTensor:
    """Made without running an op under `mode`."""
    with torch.inference_mode(False):
        return FakeTensor(mode, torch.empty_strided(sizes, strides, dtype=dtype, device="meta"), device)
