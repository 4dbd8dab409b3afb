"""Why something stays in the program, and the flag or change to the model that would let it go."""

#: By `analysis.constants.Reason`.
REASONS = {
    "input": ("it depends on an input", "If that input never changes, make it a buffer and export again."),
    "mutated": ("it is written in place", "If the write is not needed at inference, remove it and export again."),
    "returned": ("it is returned, so each call makes its own", "Return it from outside the exported program."),
    "random": ("it differs on every call", "Call .eval() before exporting, or draw it once into a buffer."),
    "symbolic shape": ("its size is dynamic", "Fix the size with --pin DIM=N."),
    "quantized weight": ("folding would undo the quantization", "To fold it, export the model with float weights."),
    "kept": ("--keep matches it", "Narrow or drop that --keep."),
    "unknown op": ("frostfold cannot tell what this op does", "Compute it once in __init__, and store it in a buffer."),
    "too large": ("storing it would pass the limit on growth", "Raise --max-growth."),
    "view": ("it is a free view of a value that is stored anyway", "Nothing to gain: it copies no data."),
}

#: For a refusal that the user can do nothing about.
NO_CURE = "No flag unlocks this."
