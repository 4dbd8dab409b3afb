"""What is known about each op by its name, such as `aten.view`. The analyses and the torch-free `inspect` share it.

A target's ops have a table of their own here, so that a stored file can be read without importing the target.
"""

from collections import defaultdict

from frostfold.common.op_traits.aten import ATEN, PRIMS, QUANTIZED
from frostfold.common.op_traits.cudnn import CUDNN
from frostfold.common.op_traits.onednn import ONEDNN
from frostfold.common.op_traits.trait import OpTable, Trait

__all__ = [
    "NAMESPACES",
    "PURE_CUSTOM_OPS",
    "TABLES",
    "OpTable",
    "Trait",
    "has_trait",
    "names_with",
    "register",
    "written_arguments",
]

TABLES: list[OpTable] = []
#: An op from any other namespace is a custom op.
NAMESPACES: set[str] = set()
#: The exceptions. Their library has other ops, of which nothing is known.
PURE_CUSTOM_OPS = ("torchao.choose_qparams_affine", "torchao.quantize_affine", "torchao.dequantize_affine")

_NAMES: dict[Trait, set[str]] = defaultdict(set)
_WRITTEN: dict[str, list[str]] = {}


def register(table: OpTable) -> None:
    """Add what a target knows about its own ops."""
    TABLES.append(table)
    NAMESPACES.add(table.namespace)
    for trait, names in table.traits.items():
        _NAMES[trait].update(f"{table.namespace}.{name}" for name in names.split())
    for name, arguments in table.written_arguments.items():
        _WRITTEN[f"{table.namespace}.{name}"] = arguments.split()


def has_trait(name: str, trait: Trait) -> bool:
    return name in _NAMES[trait]


def names_with(trait: Trait) -> frozenset[str]:
    return frozenset(_NAMES[trait])


def written_arguments(name: str, given: dict[str, object]) -> list[str]:
    """The arguments that a call writes, other than the first of an in-place op and any `out`."""
    if has_trait(name, Trait.UPDATES_STATISTICS_IN_TRAINING):
        is_training = given.get("training") or given.get("use_input_stats")
        return ["running_mean", "running_var"] if is_training else []
    return _WRITTEN.get(name, [])


for _table in (ATEN, PRIMS, QUANTIZED, ONEDNN, CUDNN):
    register(_table)
