"""What users script without frostfold: `stock_script.py IN.pt2 OUT.pt2 [MODULE]`. MODULE registers the output class."""

import importlib
import sys

import torch
from torch._inductor.constant_folding import constant_fold

source, output, *modules = sys.argv[1:]
for name in modules:
    importlib.import_module(name)
program = torch.export.load(source)
module = program.module(check_guards=False)
constant_fold(module)
torch.export.save(torch.export.export(module, *program.example_inputs), output)
