"""What every entry point does first: checks its options, and imports the modules that they name."""

from dataclasses import replace
from typing import Any

from frostfold.common.options import Options
from frostfold.common.user_modules import import_modules
from frostfold.graph.devices import require_device
from frostfold.pipeline.planning import require_known_rules


def prepare(given: dict[str, Any]) -> Options:
    options = Options.parse(**given)
    imported = (rule for module in import_modules(options.imports) for rule in getattr(module, "FROSTFOLD_RULES", ()))
    options = replace(options, rules=(*options.rules, *imported))
    require_known_rules(options)
    require_device(options.device)
    return options
