"""Maps stretches of a file into memory. The mappings are private, so a write never reaches the file."""

import mmap
import os
from collections.abc import Mapping
from typing import IO

from frostfold.common.sizes import GIB

# Linux refuses one private mapping that is larger than its memory, and each mapping holds a file descriptor.
_WINDOW = GIB


def map_spans(file: IO[bytes], spans: Mapping[str, tuple[int, int]]) -> dict[str, memoryview]:
    """The bytes from each start to each end. They outlive the file's handle and its name."""
    size, views = os.fstat(file.fileno()).st_size, {}
    window, first = memoryview(b""), 0
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if not 0 <= start <= end <= size:
            raise EOFError(f"'{name}' reaches past the end of the file")
        if start < end > first + len(window):
            first = start - start % mmap.ALLOCATIONGRANULARITY
            length = min(max(_WINDOW, end - first), size - first)
            window = memoryview(mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=first))
        views[name] = window[start - first : end - first]
    return views
