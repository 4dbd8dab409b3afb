"""`load` and `load_all`"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from frostfold.common.gc_pause import collector_paused
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.files.mapping import releasing_files
from frostfold.files.models import programs
from frostfold.graph.pool import Pool
from frostfold.graph.program import Program
from frostfold.inspection.shared_state import written_weights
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
    with releasing_files(), collector_paused():
        return LoadedProgram(_read(programs(path).get("model", Path(path)), trust_pickle), engine=chosen)


def load_all(
    path: StrPath, *, engine: EngineChoice = "auto", imports: str | Iterable[str] = (), trust_pickle: bool = False
) -> dict[str, nn.Module]:
    """Open every program of an archive or a folder, by name. They share their weights and their state."""
    chosen = engine_choice(engine)
    import_modules(imports)
    parts, pool = programs(path), Pool()
    state = written_weights(parts.values())
    modules: dict[str, nn.Module] = {}
    with releasing_files(), collector_paused():
        for name, part in parts.items():
            modules[name] = _Pooled(replace(_read(part, trust_pickle), shared_state=state), engine=chosen, pool=pool)
    return modules


def _read(path: Path, trust_pickle: bool) -> Program:
    return on_own_device(require_data(read(path, trust_pickle=trust_pickle)))


class _Pooled(LoadedProgram):
    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            raise RuntimeError("These programs share their weights, so one cannot take others. Write to its buffers.")
