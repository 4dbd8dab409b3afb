"""`load`"""

from pathlib import Path
from typing import Any

from torch import nn

from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.runtime.module import LoadedProgram
from frostfold.serialization.checkpoint import require_data
from frostfold.serialization.placement import on_own_device
from frostfold.serialization.reader import read


def load(path: StrPath, *, imports: Any = (), trust_pickle: bool = False) -> nn.Module:
    """Open any `.pt2` for inference, with its weights memory-mapped and packed for this machine."""
    import_modules(imports)
    return LoadedProgram(on_own_device(require_data(read(Path(path), trust_pickle=trust_pickle))))
