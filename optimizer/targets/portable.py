"""`--target portable`: ATen ops only, in the forms that other tools recognise."""

from collections.abc import Callable
from typing import ClassVar

from torch.fx import Node

from frostfold.graph.program import Program
from frostfold.report.records import KernelChoice
from frostfold.rewriting import rules
from frostfold.rewriting.passes import in_place
from frostfold.rewriting.passes.flat_names import flatten_names
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule


class Portable:
    """The default target. Another can derive from it, and override only what differs."""

    device: ClassVar[str] = "cpu"
    rule_names: ClassVar[tuple[str, ...]] = ()
    timed_rules: ClassVar[tuple[str, ...]] = ()
    needs_dtype_guards: ClassVar[bool] = False

    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        pass

    def stages(self) -> list[tuple[Rule, ...]]:
        return [rules.MERGES]

    def lower(self, g: Rewriter) -> list[KernelChoice]:
        return []

    def finish(self, program: Program, state: set[Node]) -> None:
        in_place.reuse_temporaries(program, everywhere=False)


class Eager(Portable):
    """A base for targets whose programs are run op by op, and are no input to another compiler."""

    def finish(self, program: Program, state: set[Node]) -> None:
        in_place.reuse_temporaries(program, everywhere=True)
        flatten_names(program, state)
