"""What a pass is, and how a list of them is run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from frostfold.common.errors import FrostfoldError, VerificationFailed
from frostfold.pipeline.compilation import Compilation
from frostfold.pipeline.graph_check import first_defect
from frostfold.pipeline.graph_text import graph_text


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline. It must leave a graph in which `graph_check` finds no defect.

    A change that the journal records is noticed. For any other change to the graph, `run` returns True.
    """

    name: str
    run: Callable[[Compilation], bool | None]
    #: Whether all of its edits go through the compilation's rewriter. If not, a change discards the analyses.
    uses_rewriter: bool = False


@dataclass(frozen=True)
class Repeat:
    """Runs `body` and then `while_changed_by`, again and again, until the latter changes nothing."""

    body: tuple[Pass, ...]
    while_changed_by: tuple[Pass, ...]


def run_passes(steps: Iterable[Pass | Repeat], compilation: Compilation) -> bool:
    """Returns whether any of them changed the graph."""
    changed = False
    for step in steps:
        if isinstance(step, Pass):
            changed |= _run(step, compilation)
            continue
        changed |= run_passes(step.body, compilation)
        while run_passes(step.while_changed_by, compilation):
            changed = True
            run_passes(step.body, compilation)
    return changed


def _run(step: Pass, compilation: Compilation) -> bool:
    options, journal = compilation.options, compilation.journal
    rewrites_before = len(journal.applied)
    try:
        changed = bool(step.run(compilation)) or len(journal.applied) > rewrites_before
    except Exception as error:
        if not isinstance(error, FrostfoldError):
            error.add_note(f"This happened in frostfold's pass '{step.name}'.")
        raise
    if changed:
        compilation.changed_by.add(step.name)
        if not step.uses_rewriter:
            compilation.forget_analyses()
    if options.printer and any(fnmatchcase(step.name, pattern) for pattern in options.print_after):
        options.printer(f"# after {step.name}\n{graph_text(compilation.program)}")
    if options.check_graph and (defect := first_defect(compilation.program)):
        raise VerificationFailed(f"The graph is malformed after the pass '{step.name}': {defect}.")
    return changed


def pass_names(steps: Sequence[Pass | Repeat]) -> list[str]:
    """In the order in which they first run."""
    names: list[str] = []
    for step in steps:
        names += [step.name] if isinstance(step, Pass) else pass_names([*step.body, *step.while_changed_by])
    return list(dict.fromkeys(names))
