"""Maps stretches of a file into memory. The mappings are private, so a write never reaches the file."""

import gc
import mmap
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from frostfold.common.sizes import GIB

# Linux refuses one private mapping that is larger than its memory, and each mapping holds a file descriptor.
WINDOW = GIB
#: Windows neither renames nor removes a file while it is mapped.
MAPPING_LOCKS_FILE = sys.platform == "win32"


def map_spans(file: IO[bytes], spans: Mapping[str, tuple[int, int]]) -> dict[str, memoryview]:
    """The bytes from each start to each end. They outlive the file's handle and its name."""
    size, views = os.fstat(file.fileno()).st_size, {}
    window, first = memoryview(b""), 0
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if not 0 <= start <= end <= size:
            raise EOFError(f"'{name}' reaches past the end of the file")
        is_empty, is_in_window = start == end, end <= first + len(window)
        if not is_empty and not is_in_window:
            first = start - start % mmap.ALLOCATIONGRANULARITY
            length = min(max(WINDOW, end - first), size - first)
            window = _map(file.fileno(), first, length)
        views[name] = window[start - first : end - first]
    return views


def _map(descriptor: int, start: int, length: int) -> memoryview:
    """On Windows, Python rewinds a file as it maps it, and a buffered reader would go on from the wrong place."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    mapped = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=start)
    os.lseek(descriptor, position, os.SEEK_SET)
    return memoryview(mapped)


def close_unused_mappings() -> None:
    """Call this before a file that was mapped is renamed or removed. A graph is a cycle, and outlives its last use."""
    if MAPPING_LOCKS_FILE:
        gc.collect()


@contextmanager
def releasing_files() -> Iterator[None]:
    """Afterwards, the files that the block has mapped and dropped can be renamed and removed. Also a decorator."""
    try:
        yield
    except BaseException as error:
        # A traceback keeps the variables of its frames, and so their programs.
        cause: BaseException | None = error
        while MAPPING_LOCKS_FILE and cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        close_unused_mappings()
