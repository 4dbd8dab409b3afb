"""`--precision int8` as three steps, for calibrating on inputs as they come."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Unpack

from frostfold.api.optimize import Result, produce
from frostfold.api.prepare import prepare
from frostfold.common.errors import UnusableInput
from frostfold.common.given_inputs import Inputs, gather_inputs
from frostfold.common.option_sets import ObserveOptions
from frostfold.common.options import StrPath
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import Case, InputMaker
from frostfold.pipeline.planning import rewrite
from frostfold.pipeline.repair import faulty_rewrites, journal_without, within_budget
from frostfold.precision.lowering import PrecisionPlanner
from frostfold.precision.observers import MinMax
from frostfold.precision.sensitivity import Calibrator, Sensitivity
from frostfold.report.records import Rewrite
from frostfold.serialization.sources import Source, open_source


@dataclass
class Observed:
    """A rewritten program with observers. Calling it like the model calibrates it on those arguments."""

    _source: Source = field(repr=False)
    _original: Program = field(repr=False)
    _chooser: PrecisionPlanner = field(repr=False)
    _culprits: list[Rewrite] = field(repr=False)
    _watch: Calibrator = field(repr=False)

    @property
    def observers(self) -> dict[str, MinMax]:
        """By the name of the layer's node. Each has the `low`, `high` and `mean` of every input channel."""
        return self._watch.observers

    @cached_property
    def _inputs(self) -> InputMaker:
        return InputMaker(self._original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        calling = self._inputs.calling
        flat = calling.flatten(args, kwargs)
        calling.check(flat)
        own = [value.detach().clone() if hasattr(value, "detach") else value for value in flat]
        self._watch.calibrate([Case(f"call {len(self._watch.cases) + 1}", own, made_up=False)])


def observe(source: Source, **options: Unpack[ObserveOptions]) -> Observed:
    """Rewrite a program, and put an observer before each layer. Takes the options of `optimize`, except `inputs`."""
    chosen = prepare({**options, "precision": options.get("precision") or "int8"}, ObserveOptions)
    if not chosen.needs_calibration:
        raise UnusableInput("observe serves the precisions int8 and auto.")
    original = open_source(source, chosen)
    chooser, culprits = PrecisionPlanner(chosen, [], []), faulty_rewrites(original, chosen)
    rewritten = rewrite(original, chosen, journal_without(chosen, culprits), chooser)
    return Observed(source, original, chooser, culprits, chooser.watch(rewritten.rewriter))


def calibrate(observed: Observed, inputs: Inputs) -> None:
    """Show the observers every input in a safetensors file, or in a folder of them."""
    observed._watch.calibrate(observed._inputs.read(inputs))


def convert(observed: Observed, output: StrPath | None = None, *, inputs: Inputs) -> Result:
    """Quantize, and judge the result on `inputs`, which should have had no part in calibration."""
    if not observed._watch.cases:
        raise UnusableInput("The observers have seen nothing. Call calibrate first.")
    options = replace(observed._chooser.options, inputs=gather_inputs(inputs))
    held_out = observed._inputs.read(options.inputs or ())
    study = Sensitivity(observed._watch, options.progress)
    chooser = PrecisionPlanner(options, observed._watch.cases, held_out, study, target=observed._chooser.target)
    return produce(
        observed._source, output, options, partial(within_budget, observed._original, chooser, observed._culprits)
    )
