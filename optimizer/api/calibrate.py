"""`--precision int8` as three steps, for calibrating on inputs as they come."""

from dataclasses import replace
from typing import Any, Unpack

from torch import Tensor

from frostfold.api.output import Output
from frostfold.api.prepare import prepare
from frostfold.api.result import Result
from frostfold.common.errors import UnusableInput
from frostfold.common.given_inputs import Inputs, gather_inputs
from frostfold.common.option_sets import ObserveOptions
from frostfold.common.options import StrPath
from frostfold.graph.cases import Case
from frostfold.graph.sample_inputs import InputMaker
from frostfold.pipeline import passes
from frostfold.pipeline.pass_manager import run_passes
from frostfold.pipeline.planning import Planner
from frostfold.pipeline.repair import repairs_before_lowering
from frostfold.precision.observers import MinMax
from frostfold.precision.planner import PrecisionPlanner, new_calibrator, uses_calibration
from frostfold.serialization.sources import Source, open_source


class Observed:
    """A rewritten program with observers. Calling it like the model calibrates it on those arguments.

    Its weights are mapped from the source. If that file is replaced it goes on, and if it is overwritten it raises.
    """

    def __init__(self, source: Source, planner: Planner) -> None:
        self._source, self._planner = source, planner
        self._inputs = InputMaker(planner.original)
        self._repairs = repairs_before_lowering(planner)
        compilation = planner.start(self._repairs.journal())
        run_passes(passes.REWRITING, compilation)
        self._calibrator = new_calibrator(compilation.rewriter, planner.options)

    @property
    def observers(self) -> dict[str, MinMax]:
        """By the name of the layer's node. Each has the `low`, `high` and `mean` of every input channel."""
        return self._calibrator.observers

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        calling = self._inputs.calling
        flat = calling.flatten(args, kwargs)
        calling.check(flat)
        own = [value.detach().clone() if isinstance(value, Tensor) else value for value in flat]
        self._calibrate([Case(f"call {len(self._calibrator.cases) + 1}", own, made_up=False)])

    def _calibrate(self, cases: list[Case]) -> None:
        self._planner.original.require_files_unchanged()
        self._calibrator.calibrate(cases)


def observe(source: Source, **options: Unpack[ObserveOptions]) -> Observed:
    """Rewrite a program, and put an observer before each layer. The precision is int8 unless another is given."""
    chosen = prepare({**options, "precision": options.get("precision") or "int8"}, ObserveOptions)
    if not uses_calibration(chosen):
        served = "int8, int4-weights and auto"
        raise UnusableInput(f"observe serves the precisions {served}. '{chosen.precision}' needs no calibration.")
    return Observed(source, Planner(open_source(source, chosen), chosen, precision=PrecisionPlanner(chosen)))


def calibrate(observed: Observed, inputs: Inputs) -> None:
    """Show these inputs to the observers."""
    observed._calibrate(observed._inputs.read(inputs))


def convert(observed: Observed, output: StrPath | None = None, *, inputs: Inputs) -> Result:
    """Quantize, and judge the result on `inputs`, which should have had no part in calibration."""
    original, target, calibrator = observed._planner.original, observed._planner.target, observed._calibrator
    if not calibrator.cases:
        raise UnusableInput("The observers have seen nothing. Call calibrate first.")
    given = gather_inputs(inputs)
    if given is None:
        raise UnusableInput("convert needs inputs to judge the result on.")
    original.require_files_unchanged()
    options = replace(observed._planner.options, inputs=given)
    destination = Output(output, observed._source, options)
    precision = PrecisionPlanner(options, calibrator.cases, observed._inputs.read(given), calibrator)
    return destination.produce(Planner(original, options, target, precision), observed._repairs)
