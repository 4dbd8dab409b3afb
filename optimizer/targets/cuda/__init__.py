"""`--target cuda`: a CUDA program from any export, with merged layers, and convs in the layout that measures faster."""

from collections.abc import Callable

import torch

from frostfold.analysis.portability import obstacle_to_gpu
from frostfold.common.errors import UnusableInput
from frostfold.graph.devices import fp32_precisions, is_available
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


class Cuda(Eager):
    """Needs no GPU. Without one it times nothing, and leaves the convs as they are."""

    device = "cuda"
    rule_names = (convs.NAME, *(rule.name for rule in around_attention.RULES))

    def __init__(self, program: Program, progress: Callable[[str], None]) -> None:
        self._device = program.device if torch.device(program.device).type == "cuda" else "cuda:0"
        if program.device not in ("cpu", self._device):
            raise UnusableInput(f"--target cuda needs a CPU or CUDA program, and this one runs on {program.device}.")
        self._tuner = Tuner(progress, _this_gpu(self._device)) if is_available(self._device) else None

    def stages(self) -> list[tuple[Rule, ...]]:
        return [rules.MERGES, around_attention.RULES]

    def lower(self, g: Rewriter) -> list[KernelChoice]:
        if obstacle := obstacle_to_gpu(g.program):
            raise UnusableInput(f"--target cuda: {obstacle}")
        g.program.device = self._device
        if self._tuner is None:
            return []
        lowering = convs.Lowering(g, self._tuner, self._device)
        run_to_fixed_point(g, (*rules.CLEANUP, lowering.rule))
        self._tuner.save()
        return lowering.choices()


def _this_gpu(device: str) -> str:
    """All that decides which layout is faster."""
    precisions = fp32_precisions(torch.device(device))
    return repr((torch.cuda.get_device_name(device), torch.backends.cudnn.version(), precisions))
