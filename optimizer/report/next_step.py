"""The next thing to try for more speed, given what was asked for and what was measured."""

from frostfold.report.records import Report, Speed

# Below this, most of a call's time goes to checking its inputs and starting its kernels.
_SHORTEST_USEFUL_MS = 0.1
# A product with fewer rows than this waits for its weights, not for arithmetic.
_FEW_ROWS = 8
_AUTO = "Next, try --precision auto --max-error 0.05, with --inputs."
#: By the precision that the run had.
_FURTHER = {
    "int16": _AUTO,
    "bf16": _AUTO,
    "fp16": _AUTO,
    "int8": _AUTO,
    "int8-weights": "Next, try --precision int4-weights, which halves the weights again.",
    "auto": "Next, try a larger --max-error, if the model can afford it.",
}


def next_step(report: Report, speed: Speed) -> str:
    """Empty if nothing is left to try."""
    precision = report.options.get("precision")
    if report.options["exact"]:
        return "Next, drop --exact, which keeps the program on torch's own ops."
    if not speed.is_gain and speed.original_ms < _SHORTEST_USEFUL_MS:
        return "These inputs are too small to gain on. Next, pass larger --inputs."
    if speed.threads is None:
        return "" if precision else "Next, try --precision fp16 or bf16."
    if not report.after.flops or (speed.torch_share > 0.5 and not speed.is_gain):
        return "" if speed.is_gain else "Next, see where the time goes with frostfold bench --per-op."
    if precision:
        return _FURTHER.get(precision, "")
    # Each row costs two operations for each weight of four bytes. A program with state mostly takes one step a call.
    if report.after.mutated or 2 * report.after.flops < _FEW_ROWS * report.after.weight_bytes:
        return "Next, try --precision int8-weights, which is for few rows, as in decoding."
    return "Next, try --precision int16, which needs no inputs and has fp16's error."
