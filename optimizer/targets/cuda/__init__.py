"""`--target cuda`: a CUDA program from any export, with merged layers and, where they measure faster, fused convs."""

from collections.abc import Callable

import torch

from frostfold.common.errors import UnusableInput
from frostfold.graph.devices import is_available
from frostfold.graph.nodes import walk
from frostfold.graph.program import Program
from frostfold.report.records import KernelChoice
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule
from frostfold.targets import around_attention
from frostfold.targets.cuda import convs
from frostfold.targets.portable import Eager
from frostfold.targets.tuning import Tuner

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


class Cuda(Eager):
    """Needs no GPU. Without one it times nothing, and leaves the convs as they are."""

    device = "cuda"
    rule_names = (convs.NAME, *(rule.name for rule in around_attention.RULES))

    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        self._device = program.device if torch.device(program.device).type == "cuda" else "cuda:0"
        if program.device not in ("cpu", self._device):
            raise UnusableInput(f"--target cuda needs a CPU or CUDA program, and this one runs on {program.device}.")
        self._tuner = Tuner(progress, torch.cuda.get_device_name(self._device)) if is_available(self._device) else None

    def stages(self) -> list[tuple[Rule, ...]]:
        return [rules.MERGES, around_attention.RULES]

    def lower(self, g: Rewriter) -> list[KernelChoice]:
        _require_movable(g.program)
        g.program.device = self._device
        if self._tuner is None:
            return []
        lowering = convs.Lowering(g, self._tuner, self._device)
        run_to_fixed_point(g, (*rules.CLEANUP, lowering.rule))
        self._tuner.save()
        return lowering.choices()


def _require_movable(program: Program) -> None:
    for node in walk(program.graph):
        if node.op != "call_function":
            continue
        op = str(node.target)
        is_cpu_autocast = "autocast" in op and node.args[:1] == ("cpu",)
        if is_cpu_autocast or any(part in op for part in _CPU_ONLY):
            raise UnusableInput(f"--target cuda: {op} works only on the CPU. Start from the original export.")
        if program.device == "cpu" and any(part in op for part in _NEEDS_A_CPU_OPERAND):
            raise UnusableInput(
                f"--target cuda: {op} needs an operand that stays on the CPU. Export the model on a GPU."
            )
