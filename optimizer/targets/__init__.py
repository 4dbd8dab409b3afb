"""Targets: each lowers a program to the kernels of one kind of machine. This is their registry."""

from frostfold.common.errors import UnusableInput
from frostfold.common.options import require_choice
from frostfold.targets.cpu import Cpu
from frostfold.targets.cuda import Cuda
from frostfold.targets.portable import Portable
from frostfold.targets.target import Target

_TARGETS: dict[str, type[Target]] = {"portable": Portable, "cpu": Cpu, "cuda": Cuda}


def register_target(name: str, target: type[Target]) -> None:
    """Make `--target NAME` available. Names are taken in any letter case."""
    if _TARGETS.setdefault(name.lower(), target) is not target:
        raise UnusableInput(f"There is already a target called '{name}'.")


def target_named(name: str) -> type[Target]:
    require_choice("--target", name, _TARGETS)
    return _TARGETS[name]


def rule_names() -> list[str]:
    """The rules that only some target runs."""
    return [name for target in _TARGETS.values() for name in target.rule_names]


def timed_rules(name: str) -> tuple[str, ...]:
    """The portable rules that a file for this target may lack on purpose. None if the target is not registered."""
    return _TARGETS[name].timed_rules if name in _TARGETS else ()
