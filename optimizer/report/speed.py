"""Puts a measured speed into words, for the first lines of every report."""

from dataclasses import dataclass

from frostfold.report.digest import counted
from frostfold.report.records import TIMING_NOISE, Report, Speed

BUSY = "The machine was busy, so these timings may be far off."


@dataclass(frozen=True)
class Gain:
    headline: str
    #: The rest of the headline's sentence.
    rest: str
    is_gain: bool = False
    #: How the result does in stock torch, and what was timed.
    details: str = ""
    #: A caution about the timings, and the next thing to try.
    notes: tuple[str, ...] = ()


def gain(report: Report) -> Gain | None:
    """None if no timing was wanted."""
    speed = report.speed
    if speed is None:
        return None if report.not_timed is None else Gain("Not timed", f": {report.not_timed}.")
    times = f"{milliseconds(speed.original_ms)} → {milliseconds(speed.loaded_ms)} with frostfold.load"
    stock = f"In stock torch: {milliseconds(speed.stock_ms)} ({ratio(speed.stock_speedup)})."
    details = f"{stock} {_conditions(speed)}"
    notes = tuple(note for note in (BUSY if speed.was_busy else "", speed.next_step) if note)
    return Gain(_headline(speed), f" on {speed.processor}: {times}", speed.is_gain, details, notes)


def milliseconds(value: float) -> str:
    decimals = 0 if value >= 100 or not value else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:,.{decimals}f} ms"


def ratio(speedup: float) -> str:
    return f"{speedup:.2f}x"


def _headline(speed: Speed) -> str:
    if speed.is_gain:
        return f"{ratio(speed.speedup)} faster"
    return "No faster" if speed.speedup > 1 - TIMING_NOISE else f"Slower ({ratio(speed.speedup)})"


def _conditions(speed: Speed) -> str:
    """The first input stands for the size of the call."""
    shown = next((f"Input {shape}" for shape in speed.inputs.values()), "No input")
    return shown + (f", {counted(speed.threads, 'thread')}." if speed.threads else ".")
