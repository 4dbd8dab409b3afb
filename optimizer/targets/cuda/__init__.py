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
from frostfold.targets.tuning import Tuner

NAMES = (convs.NAME,)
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


class Target:
    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        self._device = "cuda:0" if program.device == "cpu" else program.device
        self._tuner = Tuner(progress, torch.cuda.get_device_name(self._device)) if is_available(self._device) else None

    def stages(self) -> list[tuple[Rule, ...]]:
        return [rules.MERGES, around_attention.RULES]

    def lower(self, rewriter: Rewriter) -> list[KernelChoice]:
        for node in walk(rewriter.program.graph):
            is_cpu_autocast = "autocast" in str(node.target) and node.args[0] == "cpu"
            if is_cpu_autocast or any(mark in str(node.target) for mark in _CPU_ONLY):
                raise UnusableInput(
                    f"--target cuda: {node.target} works only on the CPU. Start from the original export."
                )
            if rewriter.program.device == "cpu" and any(mark in str(node.target) for mark in _NEEDS_A_CPU_OPERAND):
                raise UnusableInput(
                    f"--target cuda: {node.target} needs an operand that stays on the CPU. Export the model on a GPU."
                )
        rewriter.program.device = self._device
        if self._tuner is None:
            return []
        lowering = convs.Lowering(rewriter, self._tuner, self._device)
        run_to_fixed_point(rewriter, (*rules.CLEANUP, lowering.rule))
        self._tuner.save()
        return lowering.choices()
