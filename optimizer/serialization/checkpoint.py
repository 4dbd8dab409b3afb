"""Puts other weights into a program, from a checkpoint or a state dict."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.common.errors import UnusableInput
from frostfold.files.stamps import FileStamp
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import module_paths
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.graph.tensors import (
    by_storage,
    clone_together,
    has_data,
    is_plain,
    materialized_strides,
    overlapping,
    same_bits,
    share_storage,
    tie_key,
    ties,
    with_strides,
)
from frostfold.serialization.state_dicts import checkpoint_files, is_extra_state, read_state_dict

#: A wrapper's prefix has at most this many parts.
_DEEPEST_WRAPPER = 3
_MOST_LISTED = 8


class Sharing:
    """Which of a program's weights share memory. It still knows after their data has been let go."""

    def __init__(self, program: Program) -> None:
        #: The groups of weights that are one tensor under several names.
        self.ties = ties(program.tensors) + _ties_without_data(program)
        pairs = (ordered for pair in overlapping(program.tensors) for ordered in permutations(pair))
        #: Pairs in which the graph reads the first, and a write to the second may change it.
        self.views = [(view, base) for view, base in pairs if view.users]

    def with_ties(self, nodes: Collection[Node]) -> set[Node]:
        return set(nodes).union(*(tied for tied in self.ties if any(node in nodes for node in tied)))


def require_data(program: Program) -> Program:
    empty = [name for node, name in program.weights.items() if not has_data(program.tensors[node])]
    if empty:
        raise UnusableInput(f"The program holds no data for {_listed(empty)}. Give its weights with --checkpoint.")
    return program


def with_checkpoint(program: Program, checkpoint: Any) -> Program:
    """The weights share memory as the program's own did, however they do in the checkpoint."""
    files, sharing, hold = checkpoint_files(checkpoint), Sharing(program), Scratch().hold
    stamps = tuple(FileStamp.of(file) for file in files if file.is_file())
    label = str(checkpoint) if files else "The checkpoint"
    new = match_weights(program, sharing, read_state_dict(checkpoint), label, complete=True, hold=hold)
    for group in by_storage(new):
        # Weights that share memory only in the checkpoint are parted, or a write to one would change another.
        distinct = {frozenset(sharing.with_ties([node])): new[node] for node in group}
        if len(distinct) > 1:
            for tied, tensor in distinct.items():
                new |= dict.fromkeys(tied, hold(tensor.clone()))
    tensors = program.tensors | new
    for group in by_storage(program.tensors):
        # Weights that overlap without being the same tensor must go on overlapping, for one may be written.
        if len({tie_key(program.tensors[node]) for node in group}) > 1:
            together = clone_together({node: program.tensors[node] for node in group})
            tensors |= {node: copy.copy_(new[node]) if node in new else copy for node, copy in together.items()}
    return replace(program, tensors=tensors, mapped_files=program.mapped_files + stamps)


def match_weights(
    program: Program,
    sharing: Sharing,
    given: Mapping[str, Any],
    label: str,
    *,
    complete: bool,
    hold: Callable[[Tensor], Tensor] = lambda copy: copy,
) -> dict[Node, Tensor]:
    """The new value of each weight, in the dtype and layout of the old. One error lists every key that does not fit.

    If `complete`, every weight of the state dict must be given. `hold` gets the tensors that had to be copied.
    """
    names = program.weights
    keys = [key for key in given if not is_extra_state(key)]
    targets = _weight_of_each_key(program, sharing, keys, complete)
    faults: dict[str, list[str]] = defaultdict(list, unknown=[key for key in keys if key not in targets])
    matched: dict[Node, Tensor] = {}
    for key, node in targets.items():
        old, new = program.tensors[node], given[key]
        if not is_plain(new) or not has_data(new):
            faults["not dense tensors with data"].append(key)
        elif new.shape != old.shape:
            faults["misshapen"].append(f"{key} ({list(new.shape)}, not {list(old.shape)})")
        elif not _converts_exactly(new := new.detach().cpu(), old.dtype):
            faults["lossy to convert"].append(f"{key} ({new.dtype} to {old.dtype})")
        else:
            converted = new.to(old.dtype).resolve_conj().resolve_neg()
            fitted = with_strides(converted, materialized_strides(old.shape, old.stride()))
            matched[node] = fitted if share_storage(fitted, new) else hold(fitted)
    for tied in sharing.ties:
        values = [matched[node] for node in tied if node in matched]
        if not all(same_bits(value, values[0]) for value in values[1:]):
            faults["tied but different"].append(" and ".join(names[node] for node in tied))
        if values:
            matched |= dict.fromkeys(tied, values[0])
    if complete:
        offered = {*matched, *targets.values()}
        needed = (node for node in names if program.is_in_state_dict(node) or not has_data(program.tensors[node]))
        faults["missing"] = [names[node] for node in needed if node not in offered]
    else:
        stale = dict.fromkeys(view for view, base in sharing.views if base in matched and view not in matched)
        faults["missing, and share memory with a given one"] = [names[node] for node in stale]
    if listed := [f"{kind}: {_listed(wrong)}" for kind, wrong in faults.items() if wrong]:
        raise UnusableInput(f"{label} does not fit the program. Keys that are {'; '.join(listed)}.")
    return matched


def _weight_of_each_key(program: Program, sharing: Sharing, keys: Collection[str], complete: bool) -> dict[str, Node]:
    nodes = {name: node for node, name in program.weights.items()}
    found = {key: nodes[name] for key, name in _without_wrapper(keys, nodes).items() if name in nodes}
    covered = sharing.with_ties(set(found.values()))
    is_whole = all(node in covered for node in nodes.values() if node.users and program.is_in_state_dict(node))
    if complete or is_whole:
        return found
    # A few keys cannot tell a wrapper's prefix from a misspelt layer's, so part of a state dict needs exact names.
    return {key: nodes[key] for key in keys if key in nodes}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _converts_exactly(tensor: Tensor, to: torch.dtype) -> bool:
    if tensor.dtype == to:
        return True
    if tensor.is_complex() and not to.is_complex:
        return False
    back = tensor.to(to).to(tensor.dtype)
    return bool(((back == tensor) | (back.isnan() & tensor.isnan())).all())


def _without_wrapper(keys: Collection[str], names: Collection[str]) -> dict[str, str]:
    """The program's name for each key, where one side or both have a prefix such as `model.` or `module.`."""
    if all(key in names for key in keys):
        return {key: key for key in keys}
    prefixes_of: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for prefix, rest in _prefixes(name):
            prefixes_of[rest].append(prefix)
    votes = Counter((old, new) for key in keys for old, rest in _prefixes(key) for new in prefixes_of.get(rest, ()))
    # A wrapper's prefix is on every name of its side. A layer's is not, and must not be mistaken for one.
    candidates = [
        (old, new)
        for old, new in votes
        if all(key.startswith(old) for key in keys) and all(name.startswith(new) for name in names)
    ]
    # The exchange that matches most keys, and of those the shortest.
    old, new = max(candidates, key=lambda pair: (votes[pair], -len("".join(pair)), pair), default=("", ""))
    return {key: new + key.removeprefix(old) for key in keys}


def _prefixes(name: str) -> list[tuple[str, str]]:
    """Each way to cut a name after a dot, and not at all: ("", "a.b") and ("a.", "b")."""
    cuts = [position + 1 for position, letter in enumerate(name) if letter == "."]
    return [(name[:cut], name[cut:]) for cut in (0, *cuts[:_DEEPEST_WRAPPER])]


def _ties_without_data(program: Program) -> list[list[Node]]:
    """Among meta weights, a tie shows as a module that reads another module's weight, while its own is never read."""
    names, tensors = program.weights, program.tensors
    blank = [node for node in names if not has_data(tensors[node])]
    groups: dict[Node, list[Node]] = {}
    for unread in (node for node in blank if not node.users):
        owner = names[unread].rpartition(".")[0]
        alike = (node for node in blank if argument_key(tensors[node]) == argument_key(tensors[unread]))
        foreign = (node for node in alike if names[node].rpartition(".")[0] != owner)
        read = [node for node in foreign if any(module_paths(user)[-1:] == [owner] for user in node.users)]
        if len(read) == 1:
            groups.setdefault(read[0], [read[0]]).append(unread)
    return list(groups.values())
