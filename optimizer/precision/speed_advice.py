"""Says so if a precision is of no use for speed on this processor."""

from frostfold.precision.costs import Processor, fp32_rates, microseconds
from frostfold.precision.format import Format
from frostfold.precision.formats.int8 import Int8
from frostfold.precision.layers import fp32_layers, is_depthwise
from frostfold.rewriting.rewriter import Rewriter

_LEAST_SPEEDUP = 1.1
NO_ENGINE = "Without llvmlite, frostfold.load has no engine, so a lower precision brings no speed on this machine."
NOTHING_FASTER = "No precision is both faster on this processor and within the budget, so every layer stays in fp32."


def speed_warnings(g: Rewriter, wanted: Format, processor: Processor) -> list[str]:
    """For a program whose layers are all to get one format."""
    before = after = 0.0
    for layer in fp32_layers(g):
        number_format = wanted if wanted.suits(layer) else wanted.finer
        rates = number_format and number_format.rates(processor, layer)
        if rates and not is_depthwise(layer):
            before += microseconds(processor, layer, fp32_rates(next(g.evaluator.blocks(layer.weight))))
            after += microseconds(processor, layer, rates)
    if before < after * _LEAST_SPEEDUP:
        return [f"{wanted.name} brings this program no speed on this processor. It only makes the file smaller."]
    if isinstance(wanted, Int8) and processor.int8 <= processor.int16:
        return ["This processor multiplies int8 no faster than int16. int8-weights is as small, and more accurate."]
    return []
