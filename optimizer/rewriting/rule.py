"""What a rule is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from frostfold.report.advice import NO_CURE

if TYPE_CHECKING:
    from frostfold.rewriting.rewriter import Rewriter

#: What takes the place of the root node, or of several nodes. None if the pattern is not there.
Replacement = Node | dict[Node, Node] | None


class Refusal(Exception):
    """The pattern is there, but rewriting it is not safe or does not pay.

    `reason` completes "Stays because ...". `cure` is a sentence that tells the user what would allow the rewrite.
    """

    def __init__(self, reason: str, cure: str = NO_CURE) -> None:
        super().__init__(reason)
        self.reason, self.cure = reason, cure


@dataclass(frozen=True)
class Rule:
    """A function that looks at one stable node and proposes what should take its place. It never edits the graph."""

    name: str
    #: The ops, without overloads, that the rule starts from. None stands for every op, and constant nodes too.
    #: An op of a library that may not be imported goes by its name.
    roots: frozenset[Any] | None
    #: Whether results stay the same to the last bit.
    exact: bool
    apply: Callable[[Rewriter, Node], Replacement]


def rule(
    name: str, roots: Iterable[Any] | None, *, exact: bool
) -> Callable[[Callable[[Rewriter, Node], Replacement]], Rule]:
    """Functions that share a name are one rule to `--skip` and in reports."""
    return lambda apply: Rule(name, None if roots is None else frozenset(roots), exact, apply)
