"""The number formats, and their registry."""

import torch

from frostfold.common.errors import UnusableInput
from frostfold.common.options import require_choice
from frostfold.precision.format import FP32, Format
from frostfold.precision.formats.half import Half
from frostfold.precision.formats.int4_weights import Int4Weights
from frostfold.precision.formats.int8 import Int8
from frostfold.precision.formats.int8_weights import Int8Weights
from frostfold.precision.formats.int16 import Int16

ORIGINAL, AUTO = "original", "auto"

# In the order in which `auto` steps down. It passes over a format that is no faster than one before it.
_FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Int16(),
        Half("bf16", torch.bfloat16),
        Half("fp16", torch.float16),
        Int8Weights(),
        Int8(),
        Int4Weights(),
    )
}


def register_format(number_format: Format) -> None:
    """Make `--precision NAME` available. With `rates` and `emulate`, it becomes the last step down of `auto`."""
    name = number_format.name
    if name in (ORIGINAL, AUTO, FP32, *_FORMATS) or name != name.lower():
        raise UnusableInput(f"A format needs a name of its own, in lower case, and '{name}' is none.")
    _FORMATS[name] = number_format


def formats_for(precision: str) -> list[Format]:
    """Those that `--precision` may put a layer in."""
    require_choice("--precision", precision, (ORIGINAL, *_FORMATS, AUTO))
    if precision == AUTO:
        return list(_FORMATS.values())
    return [] if precision == ORIGINAL else [_FORMATS[precision]]


def rule_names() -> list[str]:
    return [rule.name for each in _FORMATS.values() for rule in each.rules]
