"""Where a plan's folded weights go as they are evaluated."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.graph.tensors import clone_together
from frostfold.pipeline.planning import Plan
from frostfold.serialization import writer
from frostfold.serialization.reader import read


class Sink(Protocol):
    """The destination of a plan: memory, a trial run or a file."""

    def materialize(self, plan: Plan) -> Program:
        """Evaluate the plan, and return the program to verify. A later call replaces the work of an earlier one."""


class InMemory:
    """The program gets weights of its own, so that it and its source cannot change each other."""

    def materialize(self, plan: Plan) -> Program:
        program = plan.folded.program
        state = clone_together({node: tensor for node, tensor in program.tensors.items() if node in plan.state})
        others = {node: tensor for node, tensor in program.tensors.items() if node not in state}
        copies = {node: tensor.clone() for node, tensor in (*others.items(), *plan.folded.values())}
        # Only writing needs the rest of the source file, which would keep that file mapped.
        interface = replace(program.interface, stored_example=None)
        return replace(program, tensors=state | copies, interface=interface, other_members={}, mapped_files=())


class OnTrial:
    """The program is for verifying only. It shares the weights of its source, and verification copies the state."""

    def materialize(self, plan: Plan) -> Program:
        program, scratch = plan.folded.program, Scratch()
        folded = {node: scratch.hold(value) for node, value in plan.folded.values()}
        return replace(program, tensors=program.tensors | folded)


@dataclass(frozen=True)
class ToFile:
    """The weights stream into a file. What is verified is that file, read back."""

    path: Path
    weights: str
    trust_pickle: bool
    will_be_verified: bool

    def materialize(self, plan: Plan) -> Program:
        program, values = plan.folded.program, plan.folded.values()
        writer.write(
            program, plan.graph, values, plan.state, self.path, self.weights, will_be_read=self.will_be_verified
        )
        if not self.will_be_verified:
            return program
        return read(self.path, trust_pickle=self.trust_pickle, hold=Scratch().hold)
