"""Decides each layer's precision."""

from collections.abc import Sequence
from dataclasses import replace

from frostfold.common.errors import UnusableInput
from frostfold.common.options import OBSERVERS as OBSERVER_NAMES
from frostfold.common.options import Options
from frostfold.graph.cases import Case
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import InputMaker
from frostfold.precision import costs
from frostfold.precision.calibration import Calibrator
from frostfold.precision.choosing import Chooser, one_format
from frostfold.precision.conversion import Choice, Conversion
from frostfold.precision.format import FP32
from frostfold.precision.formats import AUTO, formats_for
from frostfold.precision.formats.integers import Integers
from frostfold.precision.observers import OBSERVERS
from frostfold.precision.speed_advice import NO_ENGINE, NOTHING_FASTER, speed_warnings
from frostfold.precision.trials import Trials
from frostfold.report.records import LayerPrecision, Precision
from frostfold.rewriting.rewriter import Rewriter
from frostfold.targets import target_named

# The share of the budget that `auto` fills on the calibration inputs. The rest is for inputs that it has not seen.
# If a choice fails verification, `auto` takes the next share. These do not follow the size of the miss, since one
# touchy input can miss by far and be cured by a small change. The last leaves every layer in fp32.
_AIMS = (0.92, 0.7, 0.5, 0.25, 0.0)
_HELD_OUT_EVERY = 4


def uses_calibration(options: Options) -> bool:
    return any(each.uses_calibration or each.needs_calibration for each in formats_for(options.precision))


def _needs_calibration(options: Options) -> bool:
    return any(each.needs_calibration for each in formats_for(options.precision))


def with_format_defaults(options: Options) -> Options:
    """With the budget and the skipped rules that the precision implies, and no observer unless it needs one."""
    if not _needs_calibration(options):
        if options.observer not in (None, OBSERVER_NAMES[0]):
            raise UnusableInput("--observer serves --precision int8 and auto.")
        options = replace(options, observer=None)
    if options.lowers_precision and options.max_error is None:
        options = replace(options, max_error=min(each.default_budget for each in formats_for(options.precision)))
    spoilers = (name for each in formats_for(options.precision) for name in each.spoiled_by)
    return replace(options, skip=tuple(dict.fromkeys([*options.skip, *spoilers])))


def _is_for_cpu(g: Rewriter, options: Options) -> bool:
    return g.program.device == "cpu" and target_named(options.target).device == "cpu"


def _require_cpu(g: Rewriter, options: Options) -> None:
    if not _is_for_cpu(g, options):
        raise UnusableInput(f"--precision {options.precision} is for the CPU. On a GPU, use bf16 or fp16.")


def new_calibrator(g: Rewriter, options: Options) -> Calibrator:
    _require_cpu(g, options)
    return Calibrator(g, OBSERVERS[options.observer or OBSERVER_NAMES[0]])


class PrecisionPlanner:
    """Chooses a format for each layer. It outlives a plan, so that planning again does not measure again."""

    def __init__(
        self,
        options: Options,
        calibration: Sequence[Case] = (),
        held_out: Sequence[Case] = (),
        calibrator: Calibrator | None = None,
    ) -> None:
        """A `calibrator` has already run on the cases in `calibration`."""
        self._options, self._formats = options, formats_for(options.precision)
        self._calibration, self._held_out = list(calibration), list(held_out)
        self._chooser = None if calibrator is None else self._new_chooser(calibrator)
        self._speed_warnings: list[str] = []
        self._failed_choices = 0

    @classmethod
    def of(cls, original: Program, options: Options) -> "PrecisionPlanner":
        """With the user's inputs divided between calibration and those that are held out."""
        if not _needs_calibration(options) and not (uses_calibration(options) and options.inputs):
            return cls(options)
        maker = InputMaker(original)
        if options.inputs is None:
            raise UnusableInput(f"--precision {options.precision} needs real inputs. {maker.how_to_save()}")
        cases = maker.halved(maker.read(options.inputs))
        held = range(len(cases) - 1, 0, -_HELD_OUT_EVERY)
        calibration = [case for position, case in enumerate(cases) if position not in held]
        return cls(options, calibration, [cases[position] for position in reversed(held)])

    def choose(self, g: Rewriter) -> Conversion:
        options = self._options
        if self._calibration and self._chooser is None:
            options.progress("Calibrating")
            calibrator = new_calibrator(g, options)
            calibrator.calibrate(self._calibration)
            self._chooser = self._new_chooser(calibrator)
        if self._chooser and options.precision == AUTO:
            aim = _AIMS[self._failed_choices] * (options.max_error or 0.0)
            return Conversion(self._chooser.fastest(g, self._formats, aim))
        (wanted,) = self._formats
        if isinstance(wanted, Integers):
            _require_cpu(g, options)
        if _is_for_cpu(g, options):
            processor = costs.this_processor()
            self._speed_warnings = speed_warnings(g, wanted, processor) if processor else [NO_ENGINE]
        if self._chooser:
            return Conversion(self._chooser.fitted(g, wanted))
        return Conversion({name: Choice(each) for name, each in one_format(g, wanted).items()})

    def _new_chooser(self, calibrator: Calibrator) -> Chooser:
        progress = self._options.progress
        # `auto` chooses by the errors on the calibration inputs, which a weight that was fitted to them would flatter.
        fitted = [each for each in self._formats if each.needs_calibration or self._options.precision != AUTO]
        return Chooser(Trials(calibrator, fitted, progress), costs.this_processor(), progress)

    def leave_more_margin(self) -> bool:
        """Call this when a choice was over the budget. Returns whether the next one can differ."""
        if self._options.precision != AUTO or self._failed_choices + 1 == len(_AIMS):
            return False
        self._failed_choices += 1
        return True

    def record(self, layers: list[LayerPrecision]) -> Precision:
        return Precision(layers, [case.label for case in self._calibration], [case.label for case in self._held_out])

    def warnings(self, record: Precision) -> list[str]:
        found = []
        if self._calibration and not self._held_out:
            found.append(
                "There is only one input, so the error was judged on what calibration saw. Pass more --inputs."
            )
        if self._failed_choices:
            found.append("The first choice of precisions was over the budget, so auto chose again with more margin.")
        if any(layer.precision != FP32 for layer in record.layers):
            found += self._speed_warnings
        elif self._options.precision == AUTO:
            found.append(NOTHING_FASTER if costs.this_processor() else NO_ENGINE)
        else:
            found.append(f"No layer could be converted to {self._options.precision}, so the precision is unchanged.")
        return found
