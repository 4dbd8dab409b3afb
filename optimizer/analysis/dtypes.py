"""Which values are sure to have the dtype that was recorded. Torch does not check the dtypes of a program's inputs."""

import torch
from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_tensor, operand, packet
from frostfold.graph.program import Program

# These raise unless all of their tensors have one dtype.
_ONE_DTYPE = ops.named("linear addmm mm bmm matmul conv1d conv2d conv3d convolution")
_DTYPE_OF_FIRST = ops.named("embedding index index_select gather")


class SureDtypes:
    """Takes the nodes in order. An assertion makes its operand sure from there on."""

    def __init__(self, program: Program) -> None:
        self._sure = set(program.weights)

    def __contains__(self, node: Node) -> bool:
        return node in self._sure

    def add(self, node: Node) -> None:
        if packet(node) is aten._assert_tensor_metadata and arguments(node)["dtype"] is not None:
            self._sure.add(operand(node))
        elif node not in self._sure and node.op == "call_function" and _has_sure_dtype(node, self._sure):
            self._sure.add(node)


def _has_sure_dtype(node: Node, sure: set[Node]) -> bool:
    sources = [source for source in node.all_input_nodes if isinstance(fake(source), (torch.Tensor, list, tuple))]
    if sure.issuperset(sources):
        return True
    if not isinstance(node.target, OpOverload) or not is_tensor(node):
        return False
    if node.target.namespace == "mkldnn":
        return True  # the input of each is checked
    if packet(node) in _ONE_DTYPE:
        return not sure.isdisjoint(sources)
    if packet(node) in _DTYPE_OF_FIRST or packet(node) is aten.type_as:
        return operand(node, int(packet(node) is aten.type_as)) in sure
    compares = dtype(node) == torch.bool and all(
        is_tensor(source) and dtype(source) != torch.bool for source in sources
    )
    return compares or isinstance(arguments(node).get("dtype"), torch.dtype)
