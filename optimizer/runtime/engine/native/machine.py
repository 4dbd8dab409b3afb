"""What kernels need to know about the processor. They ask this, and never name an instruction set."""

import os
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from frostfold.common.errors import UnusableInput

#: Holds the engine to older instructions than the processor has, to test or to time the code for them.
ISA_VARIABLE = "FROSTFOLD_ISA"
# For each choice: LLVM's name for a processor that has no more, and the feature that the real one needs.
_OLDER = {"avx-vnni": ("haswell", "+avxvnni"), "avx2": ("haswell", "+avx2"), "sse": ("x86-64-v2", "+sse4.2")}


@dataclass(frozen=True)
class Machine:
    """The processor that code is generated for."""

    triple: str
    cpu: str
    features: str
    #: The floats in one vector register, and the number of those registers.
    lanes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_fp16(self) -> bool:
        """Without an instruction for it, LLVM would call a library that is not there."""
        return not self.is_x86 or self.lanes > 4

    @property
    def has_int16_products(self) -> bool:
        """Whether it multiplies pairs of int16 faster than fp32."""
        return self.is_x86 and self.lanes > 4

    @property
    def has_int8_products(self) -> bool:
        """Whether it adds four products of int8 to a sum in one step, with no saturation."""
        return self.has_int16_products and self._has("+avx512vnni" if self.lanes == 16 else "+avxvnni")

    @property
    def has_bf16_products(self) -> bool:
        """Whether it multiplies pairs of bf16 faster than fp32."""
        return self.lanes == 16 and self._has("+avx512bf16")

    def _has(self, feature: str) -> bool:
        return feature in self.features.split(",")


def this_machine() -> Machine:
    return _machine(os.environ.get(ISA_VARIABLE, "").lower())


@cache
def _machine(limit: str) -> Machine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    present = set(features.split(","))
    if limit and limit not in _OLDER:
        raise UnusableInput(f"{ISA_VARIABLE} takes {' or '.join(_OLDER)}, not '{limit}'.")
    if limit and _OLDER[limit][1] in present:
        return Machine(triple, *_OLDER[limit], 4 if limit == "sse" else 8, 16)
    cpu = llvm.get_host_cpu_name()
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= present:
        return Machine(triple, cpu, features, 16, 32)
    if triple.startswith("x86_64"):
        return Machine(triple, cpu, features, 8 if "+avx2" in present else 4, 16)
    return Machine(triple, cpu, features, 4, 32)
