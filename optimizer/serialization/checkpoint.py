"""Puts other weights into a program: from a safetensors checkpoint, or from a state dict."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.fx import Node

from frostfold.common.errors import UnusableInput
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import module_paths
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.graph.tensors import (
    by_storage,
    clone_together,
    dense_strides,
    has_data,
    overlapping,
    share_storage,
    with_strides,
)

_MOST_LISTED = 8


class Sharing:
    """Which weights share memory. It outlives their data."""

    def __init__(self, program: Program) -> None:
        self.ties = _ties(program)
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


def with_checkpoint(program: Program, path: Path) -> Program:
    new = match_weights(program, Sharing(program), read_checkpoint(path), f"{path}", complete=True, hold=Scratch().hold)
    result = replace(program, tensors=program.tensors | new)
    for group in by_storage(program.tensors):
        # Weights that overlap without being the same tensor must go on overlapping, for one may be written.
        if len({(program.tensors[node].data_ptr(), argument_key(program.tensors[node])) for node in group}) > 1:
            copies = clone_together({node: program.tensors[node] for node in group})
            result.tensors |= {node: copy.copy_(new[node]) if node in new else copy for node, copy in copies.items()}
    return result


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """One file, or a Hugging Face folder, sharded or not. Tensors are memory-mapped."""
    tensors: dict[str, Tensor] = {}
    with _reading(path):
        for file in checkpoint_files(path):
            with safe_open(file, "pt") as opened:
                tensors |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    return tensors


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise UnusableInput(f"Cannot read {path} as a safetensors checkpoint: {error}") from error


def checkpoint_files(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            names = ", ".join(file.name for file in found) or "no .safetensors file"
            raise UnusableInput(f"{path} holds {names}. Give --checkpoint the one file to use.")
        path = found[0]
    if path.suffix != ".json":
        return [path]
    with _reading(path):
        return [path.with_name(shard) for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def match_weights(
    program: Program,
    sharing: Sharing,
    given: Mapping[str, Tensor],
    label: str,
    *,
    complete: bool,
    hold: Callable[[Tensor], Tensor] = lambda copy: copy,
) -> dict[Node, Tensor]:
    """The new value of each weight, in the dtype and layout of the old. Every key must find its weight."""
    nodes = {name: node for node, name in program.weights.items()}
    renamed = _without_wrapper(given, nodes)
    covered = sharing.with_ties({nodes[name] for name in renamed.values() if name in nodes})
    if not complete and any(n.users and program.is_in_state_dict(n) and n not in covered for n in nodes.values()):
        renamed = {key: key for key in given}  # a few keys cannot tell a wrapper's prefix from a misspelt layer's
    problems = {"unknown": [key for key, name in renamed.items() if name not in nodes]}
    matched: dict[Node, Tensor] = {}
    for key, name in renamed.items():
        if name not in nodes:
            continue
        old, new = program.tensors[nodes[name]], given[key].detach().cpu()
        if new.shape != old.shape:
            problems.setdefault("misshapen", []).append(f"{key} ({list(new.shape)}, not {list(old.shape)})")
        elif not _converts_exactly(new, old.dtype):
            problems.setdefault("lossy to convert", []).append(f"{key} ({new.dtype} to {old.dtype})")
        else:
            strides = dense_strides(old.shape, [stride or 1 for stride in old.stride()])
            fitted = with_strides(new.to(old.dtype).resolve_conj().resolve_neg(), strides)
            matched[nodes[name]] = fitted if share_storage(fitted, new) else hold(fitted)
    for tied in sharing.ties:
        values = [matched[node] for node in tied if node in matched]
        if any(not torch.equal(value, values[0]) for value in values[1:]):
            problems.setdefault("tied but different", []).append(" and ".join(program.weights[node] for node in tied))
        matched |= dict.fromkeys(tied, values[0]) if values else {}
    if complete:
        offered = set(renamed.values())
        absent = (node for name, node in nodes.items() if node not in matched and name not in offered)
        needed = (node for node in absent if program.is_in_state_dict(node) or not has_data(program.tensors[node]))
        problems["missing"] = [program.weights[node] for node in needed]
    else:
        stale = dict.fromkeys(view for view, base in sharing.views if base in matched and view not in matched)
        problems["missing, and share memory with a given one"] = [program.weights[node] for node in stale]
    if faults := [f"{kind}: {_listed(names)}" for kind, names in problems.items() if names]:
        raise UnusableInput(f"{label} does not fit the program. Keys that are {'; '.join(faults)}.")
    return matched


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _converts_exactly(tensor: Tensor, to: torch.dtype) -> bool:
    if tensor.dtype == to:
        return True
    back = tensor.to(to).to(tensor.dtype) if to.is_complex or not tensor.is_complex() else None
    return back is not None and bool(((back == tensor) | (back.isnan() & tensor.isnan())).all())


def _without_wrapper(keys: Collection[str], names: Collection[str]) -> dict[str, str]:
    """The program's name for each key, where one side or both have a prefix such as `model.` or `module.`."""

    def splits(name: str) -> list[tuple[str, str]]:
        return [(name[:end], name[end:]) for end in (0, *(at + 1 for at, letter in enumerate(name) if letter == "."))]

    if all(key in names for key in keys):
        return {key: key for key in keys}
    prefixes: dict[str, list[str]] = {}
    for name in names:
        for prefix, rest in splits(name)[:4]:
            prefixes.setdefault(rest, []).append(prefix)
    # A wrapper's prefix is on every name of its side. A layer's is not, and must not be mistaken for one.
    votes = Counter((own, theirs) for key in keys for own, rest in splits(key)[:4] for theirs in prefixes.get(rest, ()))
    fitting = [
        (count, -len(own + theirs), own, theirs)
        for (own, theirs), count in votes.items()
        if all(key.startswith(own) for key in keys) and all(name.startswith(theirs) for name in names)
    ]
    *_, own, theirs = max(fitting, default=(0, 0, "", ""))
    return {key: theirs + key.removeprefix(own) for key in keys}


def _ties(program: Program) -> list[list[Node]]:
    """The weights that are one tensor under several names."""
    names = program.weights
    groups: dict[object, list[Node]] = {}
    for node, tensor in program.tensors.items():
        if has_data(tensor):
            groups.setdefault((tensor.data_ptr() or node, argument_key(tensor)), []).append(node)
    # Without data, a tie shows as a module that reads another module's weight, while its own is never read.
    blank = [node for node in names if not has_data(program.tensors[node])]
    for unread in (node for node in blank if not node.users):
        owner = names[unread].rpartition(".")[0]
        alike = (node for node in blank if argument_key(program.tensors[node]) == argument_key(program.tensors[unread]))
        foreign = (node for node in alike if names[node].rpartition(".")[0] != owner)
        read = [node for node in foreign if any(module_paths(user)[-1:] == [owner] for user in node.users)]
        if len(read) == 1:
            groups.setdefault(read[0], [read[0]]).append(unread)
    return [group for group in groups.values() if len(group) > 1]
