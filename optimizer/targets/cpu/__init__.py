"""`--target cpu`: oneDNN kernels with fused epilogues, in channels-last, each chosen by measurement."""

from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from frostfold import rules
from frostfold.analysis.effects import is_kept
from frostfold.program import Program
from frostfold.report.records import KernelChoice
from frostfold.rewrite.driver import run_to_fixed_point
from frostfold.rewrite.rewriter import Rewriter
from frostfold.rewrite.rule import Rule
from frostfold.targets.cpu import attention, epilogues, lowering, small_ops
from frostfold.targets.cpu.tuning import Tuner

NAMES = (
    lowering.NAME,
    epilogues.NAME,
    attention.NAME,
    *(rule.name for rule in small_ops.RULES),
)


class Target:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self._tuner = Tuner(progress)

    def stages(self) -> list[tuple[Rule, ...]]:
        """These run together with the portable rules."""
        return [(lowering.merging_rule(self._tuner),), small_ops.RULES]

    def lower(self, rewriter: Rewriter) -> list[KernelChoice]:
        kernels = lowering.Lowering(self._tuner)
        run_to_fixed_point(rewriter, (*rules.CLEANUP, kernels.rule))
        run_to_fixed_point(rewriter, (*rules.CLEANUP, *epilogues.RULES))
        # Last, so that no clean-up takes away the copies that keep its operands dense.
        run_to_fixed_point(rewriter, (attention.attention_rule(self._tuner),))
        lowering.guard_dtypes(rewriter)
        self._tuner.save()
        return kernels.choices()


def flatten_names(program: Program, state: set[Node]) -> None:
    """Stock torch walks a weight's dotted name on every call, which is a tenth of a small model's time."""
    movable = {node: name for node, name in program.weights.items() if node not in state and not is_kept(node)}
    taken = {name.partition(".")[0] for name in program.weights.values()}
    for node, name in movable.items():
        if (flat := name.replace(".", "_")) not in taken:
            taken.add(flat)
            program.inputs[node] = replace(program.inputs[node], target=flat)
