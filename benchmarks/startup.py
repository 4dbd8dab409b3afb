"""Times `frostfold.load` and one call in new processes, with an empty cache and with a warm one."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import frostfold
from benchmarks.contestants import Entry

_WARM_RUNS = 5
_SCRIPT = """
import json, sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter()
inputs = torch.load(sys.argv[2])
ready = time.perf_counter()
import frostfold
frostfold.load(sys.argv[1])(**inputs)
seconds = [imported - start, time.perf_counter() - ready]
assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys(), "Loading imported dynamo or Inductor."
print(json.dumps(seconds))
"""


def seconds_of(program: Path, inputs: Path, cache: Path) -> list[float]:
    """Those of `import torch`, and those of all that follows."""
    command = [sys.executable, "-c", _SCRIPT, str(program), str(inputs)]
    return list(json.loads(subprocess.check_output(command, env=os.environ | {"FROSTFOLD_CACHE": str(cache)})))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "minilm-dynamic", "resnet-50", "bert-base"])
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(Path(frostfold.__file__).parent, quiet=1)  # as pip does for an installed package

    print("| Model | Empty cache, s | Warm cache, s | Warm, as a share of `import torch` |\n|---|--:|--:|--:|")
    for model in arguments.models:
        entry = Entry(model, {}, arguments.folder)
        with tempfile.TemporaryDirectory() as folder:
            inputs, cache = Path(folder, "inputs.pt"), Path(folder, "cache")
            torch.save(entry.inputs, inputs)
            (_, first), *warm = (seconds_of(entry.by_default, inputs, cache) for _ in range(1 + _WARM_RUNS))
        importing, loading = map(statistics.median, zip(*warm, strict=True))
        print(f"| {model} | {first:.1f} | {loading:.2f} | {loading / importing:.0%} |", flush=True)


if __name__ == "__main__":
    main()
