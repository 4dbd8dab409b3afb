"""Why something stays in the program, and the flag or change to the model that would let it go."""

#: By `analysis.constants.Reason`.
REASONS = {
    "input": ("it depends on an input", "If that input never changes, make it a buffer and export again."),
    "mutated": ("it is written in place", "If the write is not needed at inference, remove it and export again."),
    "storage read": ("an op such as as_strided reads its storage", "Use a view or an index in place of that op."),
    "returned": ("it is returned, and the caller may edit it", "Return it from outside the exported program."),
    "random": (
        "it is random or uninitialized, and so differs on every call",
        "Call .eval() before exporting, or make it once and store it in a buffer.",
    ),
    "symbolic shape": ("its size is dynamic", "If the size never changes, pass --pin."),
    "data-dependent size": (
        "its size depends on values that can change",
        "Compute it once in __init__, and store it in a buffer.",
    ),
    "quantized weight": ("folding would undo the quantization", "To fold it, export the model with float weights."),
    "kept": ("--keep matches it", "Narrow or drop that --keep."),
    "unknown op": ("frostfold cannot tell what this op does", "Compute it once in __init__, and store it in a buffer."),
    "too large": ("storing it would pass the limit on growth", "Raise --max-growth."),
    "sparse": ("it is not a dense tensor, and only those are stored", "Make it dense, if that is small enough."),
    "view": ("it is a free view of a value that is stored anyway", "Nothing to gain: it copies no data."),
}

#: For a refusal that the user can do nothing about.
NO_CURE = "No flag unlocks this."
NO_GAIN = "Nothing to gain: it is faster as it is."
NO_OTHER_USE = "It would go if the model had no other use for that value."
NOT_RETURNED = "It would go if the model did not return that value."
CAST_THE_INPUT = "Cast the input in the model, as in x.float(), so that its dtype is known."
