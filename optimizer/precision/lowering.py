"""Decides each layer's precision, and rewrites the program to it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from frostfold.common.errors import UnusableInput
from frostfold.common.options import Options
from frostfold.graph.nodes import aten, module_path, restore_order, shape
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import Case, InputMaker
from frostfold.precision import half, int8, search, sites
from frostfold.precision.observers import OBSERVERS
from frostfold.precision.sensitivity import Calibrator, Sensitivity
from frostfold.precision.sites import FP32, HALVES, INT8
from frostfold.report.records import LayerPrecision, Precision
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.matchers.layers import LAYERS, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, Rule
from frostfold.targets import cpu, cuda

NAMES = (sites.NAME, half.NAME)
# The share of the budget that `auto` fills on the calibration inputs. The rest is for inputs that it has not seen.
_FIRST_AIM = 0.8
_HELD_OUT_EVERY = 4


@dataclass
class PrecisionPlanner:
    """Outlives a plan, so that planning again does not measure again."""

    options: Options
    calibration: list[Case]
    held_out: list[Case]
    study: Sensitivity | None = None
    aim: float = _FIRST_AIM
    #: It remembers its timings, so that each plan merges the same layers.
    target: cpu.Target | cuda.Target | None = None

    @classmethod
    def of(cls, original: Program, options: Options) -> "PrecisionPlanner":
        if options.lowers_precision and original.weights_may_change:
            raise UnusableInput(
                "A lower precision is judged on one set of weights, and those of split and freeze can change. "
                "Use optimize with --checkpoint."
            )
        if not options.needs_calibration:
            return cls(options, [], [])
        maker = InputMaker(original)
        if options.inputs is None:
            raise UnusableInput(f"--precision {options.precision} needs real inputs. {maker.how_to_save()}")
        cases = maker.halved(maker.read(options.inputs))
        held = range(len(cases) - 1, 0, -_HELD_OUT_EVERY)
        calibration = [case for position, case in enumerate(cases) if position not in held]
        return cls(options, calibration, [cases[position] for position in reversed(held)])

    def watch(self, g: Rewriter) -> Calibrator:
        if g.program.device != "cpu" or self.options.target == "cuda":
            raise UnusableInput(f"--precision {self.options.precision} is for the CPU. On a GPU, use bf16 or fp16.")
        restore_order(g.program.graph)
        return Calibrator(g, OBSERVERS[self.options.observer])

    def _choices(self, g: Rewriter) -> dict[str, str]:
        options = self.options
        if options.needs_calibration and self.study is None:
            options.progress("Calibrating")
            watch = self.watch(g)
            watch.calibrate(self.calibration)
            self.study = Sensitivity(watch, options.progress)
        if self.study is None or options.precision == INT8:
            tables = (node for node in g.program.graph.nodes if sites.table_of(g, node))
            nodes = (*(layer.node for layer in sites.fp32_layers(g)), *tables)
            return {node.name: options.precision for node in nodes}
        options.progress("Choosing")
        return search.choose(self.study.tradeoffs, self.study.error_of, self.aim * options.budget)

    def lower(self, g: Rewriter, renewed: Callable[[], Rewriter]) -> tuple[Rewriter, Precision]:
        """A rewriter does not know weights that were added after it was made, so this returns one that does."""
        choices, schemes = self._choices(g), self.study.schemes if self.study else {}
        layers = {layer.node: layer for layer in sites.fp32_layers(g)}
        statistics = {
            node: int8.add_statistics(g.program, layer, schemes[node.name])
            for node, layer in layers.items()
            if choices.get(node.name) == INT8 and node.name in schemes
        }
        tables = {node: table for node in g.program.graph.nodes if (table := sites.table_of(g, node))}
        weights = tables | {node: layer.weight for node, layer in layers.items()}
        listed = {node: list(shape(weights[node])) for node in g.program.graph.nodes if node in weights}

        def convert(g: Rewriter, node: Node) -> Replacement:
            precision, layer = choices.get(node.name) if node in listed else None, read_layer(g, node)
            if precision is None:
                return None
            if layer is None:
                if precision == INT8:
                    return int8.embedding_in_int8(g, node, tables[node])
                return half.embedding_in(g, node, tables[node], HALVES[precision])
            if precision != INT8:
                return half.layer_in(g, layer, HALVES[precision])
            if not sites.has_kernels(layer):
                raise Refusal("int8 serves linear layers, and 1d and 2d convs that are not transposed")
            if node not in statistics:
                raise Refusal("its weight is not finite, or calibration saw no range of finite values")
            return int8.layer_in_int8(g, layer, schemes[node.name], statistics[node])

        g = renewed()
        run_to_fixed_point(g, (Rule(sites.NAME, LAYERS | {aten.embedding}, False, convert),))
        records = [
            self._record(node, sizes, choices[node.name] if node._erased else FP32) for node, sizes in listed.items()
        ]
        run_to_fixed_point(g, (*rules.CLEANUP, *half.RULES))
        labels = ([case.label for case in cases] for cases in (self.calibration, self.held_out))
        return g, Precision(records, *labels)

    def warnings(self) -> list[str]:
        if self.calibration and not self.held_out:
            return ["There is only one input, so the error was judged on what calibration saw. Pass more --inputs."]
        if self.aim < _FIRST_AIM:
            return ["The first choice of precisions was over the budget, so auto chose again with more margin."]
        return []

    def _record(self, node: Node, sizes: list[int], precision: str) -> LayerPrecision:
        tradeoff = self.study.tradeoffs.get(node.name) if self.study else None
        if self.study is None or tradeoff is None:
            return LayerPrecision(node.name, module_path(node), sizes, precision)
        times = tradeoff.microseconds
        saved = round(times[FP32] - times[precision], 1) if precision in times else None
        scheme = str(self.study.schemes[node.name]) if precision == INT8 else ""
        return LayerPrecision(node.name, module_path(node), sizes, precision, scheme, tradeoff.errors[precision], saved)
