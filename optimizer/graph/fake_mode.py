"""Fake tensors that cost no import. Setting up torch's `FakeTensorMode` imports dynamo, which loading never needs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_SETTING_UP = threading.RLock()


class DeferredFakeMode(FakeTensorMode):
    """Sets itself up when an op first runs under it.

    Reading its `shape_env`, or the sizes, strides, dtype or `device` of its tensors, does not.
    """

    # All that a new `FakeTensor` asks its mode, at torch's defaults.
    allow_meta = True
    _allow_unsafe_data_ptr_access = True

    _is_set_up = False

    def __init__(self) -> None:
        """Leaves the work to `__getattr__`."""

    def __getattr__(self, name: str) -> Any:
        """Python calls this for any attribute that `FakeTensorMode.__init__` has yet to set."""
        with _SETTING_UP:
            if "shape_env" not in vars(self):
                from frostfold.graph.shape_env import new_shape_env  # this imports sympy

                self.shape_env = new_shape_env()
            if name != "shape_env" and not self._is_set_up:
                self._is_set_up = True
                super().__init__(allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=self.shape_env)
        return object.__getattribute__(self, name)


def fake_tensor(
    mode: FakeTensorMode,
    sizes: Sequence[Any],
    strides: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
    *,
    requires_grad: bool = False,
) -> FakeTensor:
    """Made without running an op under `mode`."""
    with torch.inference_mode(False):
        blank = torch.empty_strided(sizes, strides, dtype=dtype, device="meta", requires_grad=requires_grad)
        return FakeTensor(mode, blank, device)
