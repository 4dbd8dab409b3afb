"""Where frostfold keeps what it can make again."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """`$FROSTFOLD_CACHE`, or else the user's cache folder. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("FROSTFOLD_CACHE"):
        return Path(chosen)
    import platformdirs  # here, so that a bare torch image can run everything that needs no cache

    return Path(platformdirs.user_cache_dir("frostfold"))


def store(path: Path, content: bytes) -> None:
    """Whole or not at all. The cache only saves time, so a folder that cannot be written is no error."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            draft.replace(path)
