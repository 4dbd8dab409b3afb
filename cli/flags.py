"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def one_of(*choices: str, help: str) -> Any:
    """The library checks the value, and suggests one. The shell completes it."""
    return Option(metavar="|".join(choices), help=help, autocompletion=lambda: list(choices))


Model = Annotated[Path, Argument(metavar="MODEL.pt2", help="A file written by torch.export.save.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the report.")]
Quiet = Annotated[bool, Option("-q", "--quiet", help="Print only warnings, failures and errors.")]
NoProgress = Annotated[bool, Option("-q", "--quiet", help="Show no progress.")]
All = Annotated[bool, Option("--all", help="Shorten nothing.")]
Reports = Annotated[
    list[Path] | None, Option("--report", metavar="FILE", help="Also write a .json, .md or .html report. Repeatable.")
]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="Import a module or .py file that registers custom ops. Repeatable."),
]
TrustPickle = Annotated[
    bool, Option("--trust-pickle", help="Open pickled weights and inputs, which can run any code. For files you trust.")
]
Inputs = Annotated[
    Path | None,
    Option(metavar="FILE|DIR", help="Your own inputs: a safetensors file keyed by input name, or a folder of them."),
]
Target = Annotated[str, one_of("portable", "cpu", "cuda", help="Whose kernels the program may use.")]
Precision = Annotated[
    str,
    one_of("original", "bf16", "fp16", "int8", "auto", help="Of linear and conv layers. int8 and auto need --inputs."),
]
MaxError = Annotated[
    float | None, Option(metavar="E", help="The relative L2 error that a lower precision may cost.  [default: 0.02]")
]
Device = Annotated[str, Option(metavar="cpu|cuda[:N]", help="Where constants are evaluated.")]
Checkpoint = Annotated[
    Path | None, Option(metavar="FILE|DIR", help="Use these safetensors weights instead of the stored ones.")
]
NoVerify = Annotated[bool, Option("--no-verify", help="Do not compare the result with the original.")]
Exact = Annotated[bool, Option("--exact", help="Keep only rewrites whose results are bit-identical.")]
Skip = Annotated[list[str] | None, Option(metavar="RULE", help="Turn a rule off. Repeatable.")]
Keep = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Leave matching weights, modules or nodes as they are. Repeatable.")
]
MaxGrowth = Annotated[
    str | None, Option(metavar="SIZE", help="How much the weights may grow in all.  [default: 2%, or 1MiB if more]")
]
Pin = Annotated[
    list[str] | None, Option(metavar="DIM=N", help="Fix a dynamic dimension, such as input_ids.1=128. Repeatable.")
]
