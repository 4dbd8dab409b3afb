"""Finds what keeps a program from being moved to a GPU."""

from frostfold.graph.nodes import walk
from frostfold.graph.program import Program

_CPU_ONLY = ("mkldnn", "_for_cpu")
_NEEDS_A_CPU_OPERAND = (
    "packed_sequence",
    "pack_padded",
    "lstm.data",
    "gru.data",
    "rnn_tanh.data",
    "rnn_relu.data",
    "tensor_split.tensor_indices",
)


def obstacle_to_gpu(program: Program) -> str | None:
    """The first one, and what to do about it."""
    for node in walk(program.graph):
        if node.op != "call_function":
            continue
        op = str(node.target)
        is_cpu_autocast = "autocast" in op and node.args[:1] == ("cpu",)
        if is_cpu_autocast or any(part in op for part in _CPU_ONLY):
            return f"{op} works only on the CPU. Start from the original export."
        if program.device == "cpu" and any(part in op for part in _NEEDS_A_CPU_OPERAND):
            return f"{op} needs an operand that stays on the CPU. Export the model on a GPU."
    return None
