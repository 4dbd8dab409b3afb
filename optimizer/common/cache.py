"""Where frostfold keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$FROSTFOLD_CACHE`, or else the user's cache folder. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("FROSTFOLD_CACHE"):
        return Path(chosen)
    import platformdirs  # here, so that a bare torch image can run everything that needs no cache

    return Path(platformdirs.user_cache_dir("frostfold"))
