"""Export sample models to `.pt2` files."""

import argparse
from pathlib import Path

import torch

from sample_models import BUILDERS, build

parser = argparse.ArgumentParser(prog="python -m sample_models", description=__doc__)
parser.add_argument("names", nargs="+", choices=sorted(BUILDERS), metavar="NAME", help=", ".join(BUILDERS))
parser.add_argument("-o", "--folder", type=Path, default=Path("build/models"))
parser.add_argument("--decomposed", action="store_true", help="lower to core ATen first")
arguments = parser.parse_args()

arguments.folder.mkdir(parents=True, exist_ok=True)
for name in arguments.names:
    program = build(name).export()
    path = arguments.folder / f"{name}.pt2"
    torch.export.save(program.run_decompositions() if arguments.decomposed else program, path)
    print(path)
