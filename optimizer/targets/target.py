"""What a target is."""

from collections.abc import Callable
from typing import ClassVar, Protocol

from torch.fx import Node

from frostfold.graph.program import Program
from frostfold.report.records import KernelChoice
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule


class Target(Protocol):
    """Decides which ops the written program may use. The pipeline calls its methods in the order below.

    One instance serves all plans of a run, and must make the same choices in each, or the search for a faulty rewrite
    would chase a moving one.
    """

    #: The kind of device on which the result runs, if the export ran on the CPU.
    device: ClassVar[str]
    #: The names of its own rules, which `--skip` then accepts.
    rule_names: ClassVar[tuple[str, ...]]
    #: The names of the portable rules that it applies only where they measure faster.
    timed_rules: ClassVar[tuple[str, ...]]
    #: Whether its kernels accept dtypes that ATen refuses. The input of each fp32 layer is then checked.
    needs_dtype_guards: ClassVar[bool]

    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        """Raises `UnusableInput` for a program that it cannot serve. It must not edit the program."""

    def stages(self) -> list[tuple[Rule, ...]]:
        """Further stages of rules. Each runs to a fixed point together with the portable rules and earlier stages."""

    def lower(self, g: Rewriter) -> list[KernelChoice]:
        """Put in its own kernels, after the rules and before folding. Returns the choices for the report."""

    def finish(self, program: Program, state: set[Node]) -> None:
        """The last edits, after folding. `state` holds the weights that the program or its caller may change."""
