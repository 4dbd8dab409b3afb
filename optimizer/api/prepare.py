"""What every entry point does first: checks its options, and imports the modules that they name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from frostfold.common.option_sets import OptimizeOptions, parse_options
from frostfold.common.options import Options
from frostfold.common.user_modules import import_modules
from frostfold.graph.devices import require_device
from frostfold.pipeline.names import with_known_names
from frostfold.precision.planner import with_format_defaults
from frostfold.targets import target_named


def prepare(given: Mapping[str, Any], option_set: type = OptimizeOptions) -> Options:
    """The imports come first, since a module may register the target, the format or the rules that an option names."""
    options = parse_options(given, option_set)
    imported = (rule for module in import_modules(options.imports) for rule in getattr(module, "FROSTFOLD_RULES", ()))
    options = replace(options, rules=(*options.rules, *imported), has_given_budget=options.max_error is not None)
    target_named(options.target)
    options = with_known_names(with_format_defaults(options))
    require_device(options.device)
    return options
