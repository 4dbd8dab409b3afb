"""Puts a measured speed into words, for the first lines of every report."""

from dataclasses import dataclass

from frostfold.report.digest import counted
from frostfold.report.records import TIMING_NOISE, Report, Speed

_MOST_INPUTS = 2
BUSY = "The machine was busy, so these timings may be far off."


@dataclass(frozen=True)
class Gain:
    headline: str
    #: The rest of the headline's sentence.
    rest: str
    is_gain: bool = False
    #: How the result does in stock torch, and what was timed.
    details: str = ""
    next_step: str = ""


def gain(report: Report) -> Gain | None:
    """None if no timing was wanted."""
    speed = report.speed
    if speed is None:
        return None if report.not_timed is None else Gain("Not timed", f": {report.not_timed}.")
    times = f"{milliseconds(speed.original_ms)} → {milliseconds(speed.loaded_ms)} with frostfold.load"
    stock = f"In stock torch: {milliseconds(speed.stock_ms)} ({ratio(speed.stock_speedup)})."
    details = f"{stock} {_conditions(speed)}"
    return Gain(_headline(speed), f" on {speed.processor}: {times}", speed.is_gain, details, speed.next_step)


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:#.3g} ms" if value >= 1 else f"{value:.3f} ms"


def ratio(speedup: float) -> str:
    return f"{speedup:.2f}x"


def _headline(speed: Speed) -> str:
    if speed.is_gain:
        return f"{ratio(speed.speedup)} faster"
    return "No faster" if speed.speedup > 1 - TIMING_NOISE else f"Slower ({ratio(speed.speedup)})"


def _conditions(speed: Speed) -> str:
    """Inputs of one shape, such as ids and their mask, are named once."""
    first_of_shape = {str(shape): name for name, shape in reversed(speed.inputs.items())}
    inputs = [f"{name}{shape}" for name, shape in speed.inputs.items() if first_of_shape[str(shape)] == name]
    shown = ", ".join(inputs[:_MOST_INPUTS] + (["…"] if inputs[_MOST_INPUTS:] else [])) or "the example"
    return f"Timed on {shown}" + (f", {counted(speed.threads, 'thread')}." if speed.threads else ".")
