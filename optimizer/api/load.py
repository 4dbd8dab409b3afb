"""`load`"""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from frostfold.common.gc_pause import collector_paused
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.runtime.module import LoadedProgram
from frostfold.runtime.startup import EngineChoice, engine_choice
from frostfold.serialization.checkpoint import require_data
from frostfold.serialization.placement import on_own_device
from frostfold.serialization.reader import read


def load(
    path: StrPath, *, engine: EngineChoice = "auto", imports: str | Iterable[str] = (), trust_pickle: bool = False
) -> nn.Module:
    """Open any `.pt2` for inference, compiled for this machine. With `engine="torch"`, torch's own ops run it."""
    chosen = engine_choice(engine)
    import_modules(imports)
    with collector_paused():
        program = on_own_device(require_data(read(Path(path), trust_pickle=trust_pickle)))
        return LoadedProgram(program, engine=chosen)
