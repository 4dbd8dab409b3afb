"""The names of folded weights."""

import re

_SUFFIX = "_folded"


def folded_name(source: str) -> str:
    """For a value that is made from this weight or node. A second one from the same source gets a number after it."""
    return source.removesuffix(_SUFFIX) + _SUFFIX


def unfolded_name(name: str) -> str:
    """The source of a folded weight, without the numbers that only make a name unique."""
    return re.sub(rf"(_\d+)?{_SUFFIX}(_\d+)?$", "", name)
