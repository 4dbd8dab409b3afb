"""What every entry point does first: checks its options, and imports the modules that they name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from frostfold.common.errors import UnusableInput
from frostfold.common.option_sets import OptimizeOptions, parse_options
from frostfold.common.options import PRECISIONS, TARGETS, Options, require_choice
from frostfold.common.user_modules import import_modules
from frostfold.graph.devices import require_device
from frostfold.pipeline.planning import require_known_rules
from frostfold.serialization.sources import Source, input_files


def prepare(given: Mapping[str, Any], option_set: type = OptimizeOptions) -> Options:
    options = parse_options(given, option_set)
    imported = (rule for module in import_modules(options.imports) for rule in getattr(module, "FROSTFOLD_RULES", ()))
    options = replace(options, rules=(*options.rules, *imported))
    require_choice("--target", options.target, TARGETS)
    require_choice("--precision", options.precision, PRECISIONS)
    if options.observer != Options().observer and not options.needs_calibration:
        raise UnusableInput("--observer serves --precision int8 and auto.")
    require_known_rules(options)
    require_device(options.device)
    return options


def files_read(source: Source, options: Options) -> list[Path]:
    return input_files(source, replace(options, inputs=None)) + (options.inputs.files if options.inputs else [])
