"""`fuse`: groups the ops that a predicate accepts, for a backend to compile."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from frostfold.api.prepare import prepare
from frostfold.common.option_sets import OneOrMore
from frostfold.files.mapping import releasing_files
from frostfold.graph.tensors import clone_together
from frostfold.rewriting.passes import in_place
from frostfold.rewriting.passes.decomposition import decompose_into_groups
from frostfold.rewriting.passes.grouping import Predicate, group
from frostfold.serialization.exported import to_exported
from frostfold.serialization.sources import Source, open_source


@releasing_files()
def fuse(
    source: Source,
    is_fusable: Predicate,
    kind: str,
    *,
    decompose: Collection[Any] = (),
    imports: OneOrMore[str] = None,
    trust_pickle: bool = False,
) -> ExportedProgram:
    """Gather the nodes that `is_fusable` accepts into maximal groups tagged `kind`. Nothing is folded or rewritten.

    An op in `decompose` is taken apart where its pieces then join a group.
    """
    program = open_source(source, prepare({"imports": imports, "trust_pickle": trust_pickle})).copy()
    in_place.make_functional(program)
    decompose_into_groups(program, is_fusable, decompose)
    group(program, is_fusable, kind)
    in_place.reuse_temporaries(program, everywhere=False)
    return to_exported(replace(program, tensors=clone_together(program.tensors)))
