"""The number formats, and their registry."""

import torch

from frostfold.common.errors import UnusableInput
from frostfold.common.options import require_choice
from frostfold.precision.format import FP32, Format, Trial
from frostfold.precision.formats.half import Half
from frostfold.precision.formats.int8 import Int8
from frostfold.precision.formats.onednn_trials import Bf16Trial, Fp32Trial

ORIGINAL, AUTO = "original", "auto"
#: What every other format's error and time are compared with.
FP32_TRIAL: Trial = Fp32Trial()

# From the most accurate to the least, which is the order in which `auto` steps down.
_FORMATS: dict[str, Format] = {
    each.name: each for each in (Half("bf16", torch.bfloat16, Bf16Trial()), Half("fp16", torch.float16), Int8())
}


def register_format(number_format: Format) -> None:
    """Make `--precision NAME` available. If it has a trial, it becomes the last step down of `auto`."""
    name = number_format.name
    if name in (ORIGINAL, AUTO, FP32, *_FORMATS) or name != name.lower():
        raise UnusableInput(f"A format needs a name of its own, in lower case, and '{name}' is none.")
    _FORMATS[name] = number_format


def formats_for(precision: str) -> list[Format]:
    """Those that `--precision` may put a layer in."""
    require_choice("--precision", precision, (ORIGINAL, *_FORMATS, AUTO))
    if precision == AUTO:
        return [each for each in _FORMATS.values() if each.trial]
    return [] if precision == ORIGINAL else [_FORMATS[precision]]


def rule_names() -> list[str]:
    return [rule.name for each in _FORMATS.values() for rule in each.rules]
