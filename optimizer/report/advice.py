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

# By a phrase of a rule's refusal.
_CURES = {
    "--max-growth": "Raise --max-growth.",
    "other strides": "Drop --exact.",
    "also used elsewhere": "It would go if the model had no other use for that value.",
    "another axis": "Only a constant with one value for each channel can fold.",
    "pads its input": "Pad before the shift, or drop the padding.",
    "padding differs": "Pad both sides alike.",
    "pads unevenly": "Pad both sides alike.",
    "folded weight is": "Export the model in a wider dtype.",
    "filling scores": "Fill masked scores with -inf.",
    "more work": "Nothing to gain: it is faster as it is.",
    "straight back": "Nothing to gain: it is faster as it is.",
    "cannot be read from any input": "Fix the size with --pin DIM=N.",
    "is returned": "It would go if the model did not return that value.",
    "tensor of its own": "It would go if the model did not return that value.",
}


def cure_for_refusal(reason: str) -> str:
    return next((cure for phrase, cure in _CURES.items() if phrase in reason), "No flag unlocks this.")
