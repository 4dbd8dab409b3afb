"""`--target cpu`: oneDNN kernels with fused epilogues, in channels-last, each chosen by measurement."""

from collections.abc import Callable

from frostfold.common.errors import UnusableInput
from frostfold.graph.program import Program
from frostfold.report.records import KernelChoice
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule
from frostfold.targets import around_attention
from frostfold.targets.cpu import attention, epilogues, lowering, small_ops
from frostfold.targets.cpu.shared_heads import share_heads
from frostfold.targets.portable import Eager
from frostfold.targets.tuning import Tuner, this_processor


class Cpu(Eager):
    """Chooses by timing kernels on this machine. The choices bear on speed only, so a file is right on any other."""

    rule_names = (
        lowering.NAME,
        epilogues.NAME,
        attention.NAME,
        share_heads.name,
        *(rule.name for rule in (*around_attention.RULES, *small_ops.RULES)),
    )
    timed_rules = tuple(rule.name for rule in rules.MERGES)
    needs_dtype_guards = True

    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        if program.device != "cpu":
            raise UnusableInput(f"--target cpu needs a CPU program, and this one runs on {program.device}.")
        self._tuner = Tuner(progress, this_processor())

    def stages(self) -> list[tuple[Rule, ...]]:
        return [(share_heads,), (lowering.merging_rule(self._tuner),), (*around_attention.RULES, *small_ops.RULES)]

    def lower(self, g: Rewriter) -> list[KernelChoice]:
        kernels = lowering.Lowering(self._tuner)
        run_to_fixed_point(g, (*rules.CLEANUP, kernels.rule))
        run_to_fixed_point(g, (*rules.CLEANUP, *epilogues.RULES))
        # Last, so that no clean-up takes away the copies that keep its operands dense.
        run_to_fixed_point(g, (attention.attention_rule(self._tuner),))
        self._tuner.save()
        return kernels.choices()
