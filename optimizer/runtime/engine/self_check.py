"""The engine's verification, made where it runs: each region beside torch, on the program's own example."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.dimensions import Dimensions
from frostfold.graph.input_rounding import with_rounded_input
from frostfold.graph.nodes import aten
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import InputMaker
from frostfold.runtime.codegen import run_in_torch
from frostfold.runtime.engine.calls import NativeRegion

# The relative L2 error that needs no explanation, in roundings of the coarsest dtype in the region.
_PLAINLY_ROUNDING = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
_PLAINLY_ROUNDING |= {torch.int16: 4e-3, torch.uint8: 6e-2}
# Beyond that, the error may be this many times what a slight change to the weights and inputs does to torch's result.
# That change includes the rounding that a layer's mark allows.
_NUDGE, _NOISE_FACTOR = 2.0**-21, 8
_NEAR_A_TIE = 0.005


class Disagreement(Exception):
    """The message says which result differs, and by how much."""


def example_calls(program: Program) -> Iterator[list[Any]]:
    """The example and, if the program is dynamic, the same at larger sizes and then at smaller ones."""
    maker = InputMaker(program)
    yield maker.typical(None)
    usual = Dimensions(program).examples()
    if usual:
        for step in (1, -1):
            if sizes := maker.sizes_near({symbol: size + step for symbol, size in usual.items()}):
                yield maker.resized(sizes)
        yield maker.cases(None)[-1].inputs


def compared(region: NativeRegion, weights: Mapping[Node, Tensor]) -> Callable[..., Sequence[Any]]:
    """Runs the region both ways, raises `Disagreement` if they differ, and returns torch's results.

    Torch gets the weights as they were before packing.
    """
    in_torch = run_in_torch(region.region)
    rounding = {node: op for node in region.region.nodes if (op := with_rounded_input(node, region.region.weights))}
    rounding |= {node: _dithered for node in region.region.nodes if node.target is aten.round.default}
    dtypes = {step.kernel.output.dtype for step in region.lowered.schedule.steps}
    allowed = max(_PLAINLY_ROUNDING.get(dtype, 0.0) for dtype in (*dtypes, torch.float32))

    written = [region.region.inputs.index(node) for node in region.lowered.written]
    nodes = [*region.region.outputs, *region.lowered.written]

    def with_written(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor] | None:
        """The results, and then copies of the inputs that it writes, as it leaves them."""
        own = [value.clone() if at in written else value for at, value in enumerate(inputs)]
        results = function(*own)
        return None if results is None else [*results, *(own[at] for at in written)]

    def run(*inputs: Any) -> Sequence[Any]:
        # Compared on copies, which overlap nothing.
        actual = with_written(lambda *own: region.native(own), inputs)
        expected = with_written(in_torch(weights), inputs) or []
        if actual and max(map(_error, expected, actual)) > allowed:
            nudged_weights = {node: _nudged(weights[node]) for node in region.region.weights}
            nudged_inputs = [_nudged(x) if isinstance(x, Tensor) else x for x in inputs]
            nudged = with_written(run_in_torch(region.region, rounding)(nudged_weights), nudged_inputs) or []
            for node, *results in zip(nodes, expected, actual, nudged, strict=True):
                error, noise = _error_and_noise(*results)
                if error > max(allowed, _NOISE_FACTOR * noise) or error == math.inf:
                    raise Disagreement(f"'{node.name}' is off by {error:.1e}")
        return in_torch(weights)(*inputs) if written else expected

    return run


def _error_and_noise(expected: Tensor, actual: Tensor, nudged: Tensor) -> tuple[float, float]:
    """If the nudge moves about as many NaNs and infinities as the engine does, only the other elements count."""
    if expected.shape == actual.shape:
        by_engine, by_nudge = (int((other.isfinite() != expected.isfinite()).sum()) for other in (actual, nudged))
        if 0 < by_engine <= _NOISE_FACTOR * by_nudge:
            is_finite = expected.isfinite() & actual.isfinite() & nudged.isfinite()
            expected, actual, nudged = (result[is_finite] for result in (expected, actual, nudged))
    return _error(expected, actual), _error(expected, nudged)


def _dithered(x: Tensor) -> Tensor:
    """The engine may take a tie the other way where a nudge happens not to, so a few values always do."""
    return torch.empty_like(x).uniform_(-_NEAR_A_TIE, _NEAR_A_TIE).add_(x).round_()


def _nudged(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    step = max(_NUDGE, torch.finfo(tensor.dtype).eps)
    return torch.empty_like(tensor).uniform_(1 - step, 1 + step).mul_(tensor)


def _error(expected: Tensor, actual: Tensor) -> float:
    """Relative, in L2. Infinite if NaNs or infinities are in other places."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    if torch.equal(expected, actual):
        return 0.0
    expected, actual = expected.float(), actual.float()
    is_ordinary = expected.abs() < 1e8  # a mask's fill value would hide every other error
    if not torch.allclose(expected[~is_ordinary], actual[~is_ordinary], rtol=0.1, equal_nan=True):
        return math.inf
    expected, actual = expected.where(is_ordinary, 0), actual.where(is_ordinary, 0)
    distance, length = (float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (expected - actual, expected))
    return distance / max(length, 1e-30) if math.isfinite(distance) else math.inf
