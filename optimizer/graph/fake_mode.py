"""Fake tensors that cost no import. Setting up torch's `FakeTensorMode` imports dynamo, which loading never needs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_SETTING_UP = threading.RLock()


class DeferredFakeMode(FakeTensorMode):
    """Sets itself up when an op first runs under it, or its `shape_env` is asked for.

    Reading the sizes, strides, dtype or `device` of its tensors does neither.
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
            if not self._is_set_up:
                from torch.fx.experimental.symbolic_shapes import ShapeEnv

                self._is_set_up = True
                shape_env = ShapeEnv(assume_static_by_default=True)
                super().__init__(allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env)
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
