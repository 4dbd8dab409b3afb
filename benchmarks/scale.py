"""Times each step on graphs of growing size, and prints a Markdown table of microseconds for each node."""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Graph, Node

import frostfold
from frostfold.graph.nodes import results
from frostfold.graph.program import Uncompiled
from frostfold.serialization import serde, writer
from frostfold.serialization.exported import from_exported


class Layers(nn.Module):
    """A deep network: every copy has weights of its own, and most of its nodes are rewritten."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return (x + y * torch.arange(4).sin()).tanh().view(-1, 2, 2).view(-1, 4) / 4


class Steps(nn.Module):
    """An unrolled loop: all copies read the same weights, and write the same state."""

    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Linear(4, 8)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.cell(x).chunk(2, 1)
        self.total.mul_(0.5).add_(x)
        result: Tensor = gate.sigmoid() * value.tanh() / 2
        return result


class Attention(nn.Module):
    """Exported with a dynamic length."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.projections = nn.LayerNorm(4), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).view(1, x.shape[0], 2, 2).transpose(1, 2) for layer in self.projections)
        mixed: Tensor = (q @ k.mT / 2).softmax(-1) @ v
        return (x + mixed.transpose(1, 2).reshape(x.shape[0], 4)) / 2


KINDS: dict[str, Callable[[], nn.Module]] = {"layers": Layers, "steps": Steps, "attention": Attention}


def write_chain(block: nn.Module, nodes: int, path: Path) -> None:
    """Copies of an exported block, each fed by the one before. Exporting so many would take far longer."""
    shares_weights, dynamic = isinstance(block, Steps), [{0: Dim("length")}] if isinstance(block, Attention) else None
    program = from_exported(torch.export.export(block.eval(), (torch.randn(2, 4),), dynamic_shapes=dynamic))
    ops = [node for node in program.graph.nodes if node.op == "call_function"]
    copies, weights, graph = range(nodes // len(ops)), program.weights, Graph()
    inputs, tensors, twins = {}, {}, [dict[Node, Node]() for _ in copies]
    for old, spec in program.inputs.items():
        for number in copies[: len(copies) if old in weights and not shares_weights else 1]:
            new = twins[number][old] = graph.placeholder(f"{old.name}_copy{number}" if old in weights else old.name)
            new.meta = dict(old.meta)
            inputs[new] = replace(spec, target=f"{number}.{spec.target}") if old in weights else spec
            if old in weights:
                tensor = program.tensors[old]
                tensors[new] = tensor * (1 + torch.rand(tensor.shape) / 8).to(tensor.dtype)
    (x,), (result,) = program.user_inputs, results(program.graph)
    last = twins[0][x]
    for own in twins:
        known = twins[0] | own | {x: last}
        for node in ops:
            known[node] = graph.node_copy(node, known.__getitem__)
        last = known[result]
    graph.output((last,))
    chain = replace(program, module=Uncompiled({}, graph), inputs=inputs, tensors=tensors)
    writer.write(chain, serde.encode_graph(chain), (), set(), path, "embedded")


def steps(source: Path) -> dict[str, Callable[[], object]]:
    output = source.with_name("out.pt2")
    return {
        "optimize": lambda: frostfold.optimize(source, output),
        "inspect": lambda: frostfold.inspect(source),
        "diff": lambda: frostfold.diff(source, output),
        "load": lambda: frostfold.load(output),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2_000, 20_000, 100_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "chain.pt2")
        write_chain(Layers(), 100, source)
        for step in steps(source).values():  # imports are no part of the figures
            step()
        print(f"| Graph | Nodes | {' | '.join(steps(source))} |\n|---{'|--:' * (len(steps(source)) + 1)}|")
        for kind, block in KINDS.items():
            for nodes in arguments.sizes:
                torch.manual_seed(0)  # some weights make a long chain chaotic, and verification then searches in vain
                write_chain(block(), nodes, source)
                cells = []
                for step in steps(source).values():
                    gc.collect()  # of what the step before left
                    start = time.perf_counter()
                    step()
                    cells.append(f"{(time.perf_counter() - start) / nodes * 1e6:,.0f}")
                print(f"| {kind} | {nodes:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
