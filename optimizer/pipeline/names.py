"""The names of rules and passes, and the options that refer to them."""

import fnmatch
from dataclasses import replace

from frostfold import targets
from frostfold.common.errors import UnusableInput, suggestion
from frostfold.common.options import Options
from frostfold.pipeline import passes
from frostfold.pipeline.pass_manager import pass_names
from frostfold.precision import conversion, formats
from frostfold.rewriting import rules


def known_rules(options: Options) -> list[str]:
    """The portable rules, those of every target and format, and the user's own."""
    own = (rule.name for rule in options.rules)
    return list(dict.fromkeys([*rules.NAMES, *targets.rule_names(), conversion.NAME, *formats.rule_names(), *own]))


def with_known_names(options: Options) -> Options:
    """The options with each rule's and pass's name in its proper letter case. An unknown name is refused."""
    known = known_rules(options)
    spellings = {name.lower(): name for name in known}
    for typed in options.skip:
        if typed.lower() not in spellings:
            hint = suggestion(typed, known) or f" The rules are {', '.join(known)}."
            raise UnusableInput(f"--skip: there is no rule '{typed}'.{hint}")
    skip = tuple(typed if typed in known else spellings[typed.lower()] for typed in options.skip)

    steps, patterns = pass_names(passes.PASSES), tuple(typed.lower() for typed in options.print_after)
    for pattern in patterns:
        if not fnmatch.filter(steps, pattern):
            raise UnusableInput(f"--print-after: there is no pass '{pattern}'. The passes are {', '.join(steps)}.")
    return replace(options, skip=skip, print_after=patterns)
