"""`split`: the constant graph and the main graph, as two ordinary programs that work with any checkpoint."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node

from frostfold.api.prepare import prepare
from frostfold.common.errors import UnusableInput
from frostfold.common.option_sets import SplitOptions
from frostfold.common.options import StrPath
from frostfold.files import staging
from frostfold.files.mapping import releasing_files
from frostfold.folding.fold import Folded
from frostfold.graph import pytrees
from frostfold.graph.nodes import dtype, results, shape
from frostfold.graph.program import Interface, Program, Uncompiled
from frostfold.graph.sample_inputs import InputMaker
from frostfold.graph.tensors import clone_together
from frostfold.pipeline.repair import until_verified
from frostfold.pipeline.sinks import OnTrial
from frostfold.report.records import Report
from frostfold.serialization import destination, serde, writer
from frostfold.serialization.checkpoint import Sharing
from frostfold.serialization.exported import to_exported
from frostfold.serialization.sources import Source, input_files, open_source

MANIFEST_FORMAT = 1
_FILES = ["constant.pt2", "main.pt2", "manifest.json"]
_USER_INPUT = InputSpec(InputKind.USER_INPUT, TensorArgument(""), None)


@dataclass
class Halves:
    """`main(*constant(*weights), *args, **kwargs)`, with the weights in the order of `manifest["weights"]`."""

    manifest: dict[str, Any]
    report: Report
    _programs: dict[str, Program] = field(repr=False)

    @cached_property
    def constant(self) -> ExportedProgram:
        return to_exported(self._programs["constant"])

    @cached_property
    def main(self) -> ExportedProgram:
        return to_exported(self._programs["main"])


@releasing_files()
def split(
    source: Source, output: StrPath | None = None, *, fold_constructors: bool = True, **options: Unpack[SplitOptions]
) -> Halves:
    """With `output`, writes both halves and the manifest into that folder."""
    chosen = prepare(options, SplitOptions)
    if output is not None:
        _require_writable(Path(output), input_files(source, chosen))
    original = replace(open_source(source, chosen), weights_may_change=True)
    _require_no_hidden_views(original)
    if not fold_constructors and any(map(_is_constructor, original.graph.nodes)):
        chosen = replace(chosen, keep=(*chosen.keep, _is_constructor))
    _, planned = until_verified(original, chosen, OnTrial())

    folded = planned.folded
    values = [
        {"name": name, "state": node in planned.state} | _described(node)
        for node, name in folded.program.weights.items()
    ]
    constant = _constant_half(original, folded)
    weights = [
        {"name": name} | _described(node) for node, name in original.weights.items() if original.is_in_state_dict(node)
    ]
    programs = {"constant": constant, "main": _main_half(folded.program)}
    manifest = {"format": MANIFEST_FORMAT, "weights": weights, "values": values}
    original.require_files_unchanged()
    files = {} if output is None else _write(Path(output), programs, manifest)
    return Halves(manifest, replace(planned.report, files=files), programs)


def _require_writable(folder: Path, inputs: list[Path]) -> None:
    destination.require_apart([folder / name for name in _FILES], inputs)
    manifest = folder / _FILES[-1]
    if manifest.is_file() and not re.match(rb'{\s*"format": \d+,\s*"weights": \[', manifest.read_bytes()):
        raise UnusableInput(f"{manifest} exists and frostfold did not write it. Choose another folder with -o.")


def _require_no_hidden_views(program: Program) -> None:
    for view, base in Sharing(program).views:
        if program.is_in_state_dict(base) and not program.is_in_state_dict(view):
            raise UnusableInput(
                f"'{program.weights[view]}' shares memory with '{program.weights[base]}' but is not in the state dict, "
                "so it could not follow a checkpoint. Compute it in forward, or register it as a persistent buffer."
            )


def _is_constructor(node: Node) -> bool:
    return node.op == "call_function" and not node.all_input_nodes


def _described(node: Node) -> dict[str, Any]:
    return {"dtype": str(dtype(node)).removeprefix("torch."), "shape": list(shape(node))}


def _blank(node: Node) -> torch.Tensor:
    """A sample input that takes no room. Torch checks shapes and guards only for a program that has some."""
    return torch.zeros((), dtype=dtype(node)).expand(shape(node))


def _constant_half(original: Program, folded: Folded) -> Program:
    """Takes the whole state dict, and returns every weight of the main half. It holds what no checkpoint does."""
    graph, by_name = Graph(), dict[str, Node]()
    inputs, tensors = dict[Node, InputSpec](), dict[Node, torch.Tensor]()
    needed = {*folded.sources.values(), *folded.kept.values()}
    for old, name in sorted(original.weights.items(), key=lambda pair: original.is_in_state_dict(pair[0])):
        is_input = original.is_in_state_dict(old)
        if is_input or name in needed:
            node = by_name[name] = graph.placeholder(old.name)
            node.meta = dict(old.meta)
            if is_input:
                inputs[node] = _USER_INPUT
            else:
                inputs[node], tensors[node] = original.inputs[old], original.tensors[old]
    node_map = {node: by_name[name] for node, name in folded.sources.items()}
    for node in folded.constant_graph.nodes:
        if node.op == "call_function":
            node_map[node] = graph.node_copy(node, node_map.__getitem__)
    values = {
        weight: node_map[result]
        for weight, result in zip(folded.folded_weights, results(folded.constant_graph), strict=True)
    }
    values |= {weight: by_name[name] for weight, name in folded.kept.items()}
    graph.output(tuple(values[weight] for weight in folded.program.weights))

    given = [node for node in inputs if node not in tensors]
    in_spec = pytrees.with_leading_values(pytrees.NO_ARGUMENTS, len(given))
    example: Any = (tuple(map(_blank, given)), {})
    interface = Interface(in_spec, pytrees.flat_tuple(len(values)), [node.name for node in given], {}, [], example)
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None) for _ in values]
    main = folded.program
    return Program(
        Uncompiled({}, graph),
        inputs,
        outputs,
        clone_together(tensors),
        interface,
        main.fakes,
        ["TRAINING"],
        device=main.device,
    )


def _main_half(main: Program) -> Program:
    """The weights become the first arguments."""
    names, interface = main.weights, main.interface
    maker = InputMaker(main)
    args, kwargs = maker.calling.unflatten_inputs(maker.typical(None), builtin_only=True)
    positional = maker.calling.positional_names
    nodes = {name: node for node, name in names.items()}

    def shifted(guard: str) -> str:
        return re.sub(r"(?<=L\['flat_args'\]\[)\d+", lambda index: str(int(index[0]) + len(names)), guard)

    def as_input_mutation(spec: OutputSpec) -> OutputSpec:
        is_state = spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
        return OutputSpec(OutputKind.USER_INPUT_MUTATION, spec.arg, nodes[str(spec.target)].name) if is_state else spec

    return replace(
        main,
        inputs=main.inputs | dict.fromkeys(names, _USER_INPUT),
        outputs=list(map(as_input_mutation, main.outputs)),
        tensors={},
        other_members={},
        mapped_files=(),
        interface=replace(
            interface,
            in_spec=pytrees.with_leading_values(interface.in_spec, len(names)),
            argument_names=[*(node.name for node in names), *positional, *kwargs],
            guards=list(map(shifted, interface.guards)),
            example=((*map(_blank, names), *args), kwargs),
            stored_example=None,
        ),
    )


def _write(folder: Path, programs: dict[str, Program], manifest: dict[str, Any]) -> dict[str, int]:
    with staging.staged_files(folder, _FILES, create=True) as drafts:
        for name, program in programs.items():
            writer.write(
                program, serde.encode_graph(program), (), set(program.tensors), drafts / f"{name}.pt2", "embedded"
            )
        (drafts / _FILES[-1]).write_text(json.dumps(manifest, indent=1))
    return {str(folder / name): (folder / name).stat().st_size for name in _FILES}
