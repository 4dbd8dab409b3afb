"""Estimates how far each layer's rounding moves the outputs, for all layers in one run forward and one back.

A small change `d` in a layer's result moves the outputs by `J d`. If `g` is the gradient of the outputs' product with
random signs, then `(g . d) ** 2` is on average the square of that length.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from frostfold.common.errors import UnusableInput
from frostfold.graph.cases import Case
from frostfold.precision.format import FP32, LayerFunction
from frostfold.precision.instrumented import InstrumentedProgram

_PARTS = 8
# Larger outputs are a mask's fill value.
_MASKED = 1e8

#: By layer and then by precision.
Functions = Mapping[str, Mapping[str, LayerFunction]]
Errors = dict[str, dict[str, float]]


def errors_alone(program: InstrumentedProgram, cases: Sequence[Case], functions: Functions) -> Errors:
    """The outputs' relative error with only one layer out of fp32. Each layer's functions include that for fp32."""
    runs = [_squared_errors(program, case, functions, seed) for seed, case in enumerate(cases)]
    return {
        name: {each: math.sqrt(sum(run.get((name, each), 0.0) for run in runs) / len(runs)) for each in precisions}
        for name, precisions in functions.items()
    }


@torch.inference_mode(False)
def _squared_errors(
    program: InstrumentedProgram, case: Case, functions: Functions, seed: int
) -> dict[tuple[str, str], float]:
    """Where no gradient gets through, as before an argmax, the error in the layer's own result stands in."""
    squares: dict[tuple[str, str], float] = {}
    anchor = torch.zeros((), requires_grad=True, device="cpu")  # what the way back leads to

    def changes(name: str, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        exact = functions[name][FP32](x)
        with torch.no_grad():
            others = ((precision, run) for precision, run in functions[name].items() if precision != FP32)
            found = {precision: (run(x.detach()) - exact).bfloat16() for precision, run in others}
            for precision, change in found.items():
                squares[name, precision] = float((change.float().norm() / exact.norm()).nan_to_num().square())
        return exact, found

    def weigh(name: str, found: dict[str, Tensor], gradient: Tensor) -> None:
        for precision, change in found.items():
            if math.isfinite(square := _squared_sum((gradient * change).flatten())):
                squares[name, precision] = square

    def watched(name: str, x: Tensor) -> Tensor:
        exact, found = changes(name, x)
        result = exact + anchor
        if result.requires_grad:
            result.register_hook(partial(weigh, name, found))
        return result

    stand_ins = {name: partial(watched, name) for name in functions}
    try:
        # What is saved for the way back is copied, since the program may overwrite it.
        with torch.autograd.graph.saved_tensors_hooks(_copied, lambda saved: saved):
            outputs = program(case, stand_ins, with_gradients=True)
            _send_back_signs(outputs, anchor, seed)
    except UnusableInput:  # an op refuses tensors that have gradients
        program(case, stand_ins)
    return squares


def _squared_sum(terms: Tensor) -> float:
    """A steadier estimate than the square itself. Errors may be alike within a part, or independent throughout."""
    in_parts = sum(float(part.sum()) ** 2 for part in terms.chunk(_PARTS))
    return (in_parts + float(terms.norm()) ** 2) / 2


def _copied(saved: Tensor) -> Tensor:
    return saved.detach().clone() if saved.requires_grad else saved


def _send_back_signs(outputs: list[Tensor], anchor: Tensor, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)

    def signs(output: Tensor) -> Tensor:
        counts = output.abs() < _MASKED
        drawn = torch.randint(2, output.shape, generator=generator, device="cpu") * 2 - 1
        length: Tensor = output[counts].float().norm().clamp_min(1e-30)
        return (drawn * counts / length).to(output.dtype)

    if reached := [output for output in outputs if output.requires_grad and output.is_floating_point()]:
        with suppress(RuntimeError):  # an op has no derivative
            torch.autograd.grad(reached, anchor, [signs(output.detach()) for output in reached], allow_unused=True)
