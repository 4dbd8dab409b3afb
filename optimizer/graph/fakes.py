"""Shape inference, on torch's fake tensors."""

import logging
import operator
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph.fake_mode import DeferredFakeMode
from frostfold.graph.nodes import SYMBOLIC_SCALARS, aten, expression, fake, op_name, symbols
from frostfold.graph.tensors import channels_last

CANNOT_INFER = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)
BATCH_NORMS = (aten.batch_norm, aten._native_batch_norm_legit_no_training)
_RESHAPES = (aten.view, aten.view_as, aten._unsafe_view, aten.reshape, aten.reshape_as, aten.unflatten)
_FAKE_LOG = logging.getLogger(FakeTensor.__module__)


class Fakes:
    """Runs ops on fake values. Layers repeat, so results are remembered and shared between nodes."""

    def __init__(self, graph: Graph) -> None:
        values = (value for node in graph.nodes for value in tree_leaves(fake(node)))
        modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
        self._mode: Any = next(modes, None) or DeferredFakeMode()
        self._known: dict[Hashable, Any] = {}

    @property
    def mode(self) -> Any:
        return self._mode

    @contextmanager
    def active(self) -> Iterator[None]:
        # A guard added here would narrow the program's dynamic ranges behind the user's back.
        shapes = self._mode.shape_env
        # Torch logs a traceback for an op that raises, and to us that is only an answer.
        quiet = logging.Filter("no logger has this name")
        _FAKE_LOG.addFilter(quiet)
        try:
            with self._mode, torch.no_grad(), shapes.suppress_guards() if shapes else nullcontext():
                yield
        finally:
            _FAKE_LOG.removeFilter(quiet)

    def infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The fake result of calling `op` on nodes and literals."""
        args, kwargs = map_arg((args, kwargs), fake)
        if op is operator.getitem:
            return args[0][args[1]]
        key = (op, argument_key(args), argument_key(kwargs))
        if key not in self._known:
            dynamic = symbols([*args, *kwargs.values()])
            with self.active(), enable_python_dispatcher() if dynamic else nullcontext():
                self._known[key] = _result(op, args, kwargs)
        return self._known[key]

    def tensor(self, like: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
        with self.active():
            return torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)

    def copy(self, like: torch.Tensor) -> torch.Tensor:
        return self.tensor(like, like.shape, like.stride())

    def scalar(self, like: Any, expr: Any, hint: Any) -> Any:
        """A symbolic int, float or bool, as `like` is."""
        return type(like)(SymNode(expr, self._mode.shape_env, like.node.pytype, hint))


def _result(op: Any, args: Any, kwargs: Any) -> Any:
    if has_trait(op_name(op), Trait.LIBRARY_LAYER):
        return _library_result(op, args)
    if getattr(op, "overloadpacket", None) in BATCH_NORMS:
        # The real kernel gives one of the two usual layouts, whichever is nearer to the input's.
        args = (torch.empty_like(args[0], memory_format=suggest_memory_format(args[0])), *args[1:])
    result = op(*args, **kwargs)
    return _with_real_strides(args[0], result) if reshapes_to_image(op, result) else result


def reshapes_to_image(op: Any, result: Any) -> bool:
    """Whether a reshape gives an image with a dimension of size one, whose stride the fake kernel gets wrong.

    Kernels read that stride: after `tokens.mT.reshape(1, C, H, W)`, the real ones do not see channels-last.
    """
    if getattr(op, "overloadpacket", None) not in _RESHAPES or not isinstance(result, torch.Tensor):
        return False
    return result.dim() in (4, 5) and not symbols(result) and 1 in result.shape


def _with_real_strides(source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if symbols(source) or source.dtype != result.dtype:
        return result
    with unset_fake_temporarily():
        real = torch.empty_strided(source.shape, source.stride(), device="meta").reshape(result.shape)
    return result.as_strided(result.shape, real.stride())


def _library_result(op: Any, args: Any) -> Any:
    """By way of ATen: a library's own fake kernels are missing, or wrong about strides or dynamic sizes."""
    given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=True))
    source, weight = args[0], given.get("W", args[1])
    if "stride" not in given:
        return source.new_empty((*source.shape[:-1], weight.shape[0]))
    geometry = (given["stride"], given["padding"], given["dilation"], "output_padding" in given)
    result = torch.convolution(source, weight, None, *geometry, given.get("output_padding", [0]), given["groups"])
    if has_trait(op_name(op), Trait.CHANNELS_LAST_RESULT):
        return torch.empty_like(result, memory_format=channels_last(result.dim()))
    return result


def argument_key(value: Any) -> Hashable:
    """A key that is equal only for arguments that no op can tell apart: 1, 1.0 and True differ, as do the zeros."""
    if isinstance(value, Node):
        return value
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.device, *map(expression, value.shape), *map(expression, value.stride()))
    if isinstance(value, (list, tuple)):
        return tuple(map(argument_key, value))
    if isinstance(value, dict):
        return tuple((name, argument_key(item)) for name, item in value.items())
    return ("symbolic", value.node.expr) if isinstance(value, SYMBOLIC_SCALARS) else repr(value)
