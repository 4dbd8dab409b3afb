"""Stops a `while_loop` that does not end. Steps are counted, not seconds, so every machine gives the same verdict."""

from torch.fx import GraphModule, Node

from frostfold.graph.nodes import operand, subgraph, walk


class EndlessLoop(Exception):
    """The loops of one call have taken more steps than they were allowed."""


def is_loop(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "").startswith("while_loop")


class StepCounter:
    """Counts the steps of all loops in a module, and raises `EndlessLoop` in the step that passes the limit."""

    def __init__(self) -> None:
        self.steps = 0
        self._limit: int | None = None

    def attach(self, module: GraphModule) -> None:
        """Edits the module's loops."""
        for loop in list(filter(is_loop, walk(module.graph))):
            condition = subgraph(operand(loop))
            with condition.graph.inserting_before(condition.graph.output_node()):
                condition.graph.call_function(self._count_step)
            condition.recompile()

    def start(self, limit: int | None) -> None:
        self.steps, self._limit = 0, limit

    def _count_step(self) -> None:
        self.steps += 1
        if self._limit is not None and self.steps > self._limit:
            raise EndlessLoop(f"a while_loop has not ended after {self._limit:,} steps")
