"""Torch's `ShapeEnv`, without the two debugging aids for whose sake it imports dynamo and Inductor."""

import sys
from types import ModuleType
from typing import Any

from torch._guards import SLoc
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_VALIDATOR = "torch.fx.experimental.validator"


class _UnlocatedShapeEnv(ShapeEnv):
    def _get_stack_summary(self, is_debug: bool = False, framework_loc: str | None = None) -> tuple[SLoc, str]:
        """Its log does not say at which line of Python a fact was learned."""
        return SLoc(framework_loc, None), ""


def new_shape_env() -> Any:
    """The constructor imports the validator only to hear that it is off. If it is, a stand-in gives that answer."""
    stand_in = ModuleType(_VALIDATOR)
    vars(stand_in)["translation_validation_enabled"] = lambda: False
    if not _config.translation_validation:
        sys.modules.setdefault(_VALIDATOR, stand_in)
    try:
        return _UnlocatedShapeEnv(assume_static_by_default=True)
    finally:
        if sys.modules.get(_VALIDATOR) is stand_in:
            del sys.modules[_VALIDATOR]
