"""Byte counts, as people type and read them."""

import re

from frostfold.common.errors import UnusableInput

MIB, GIB = 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """`10MB` and `10m` are powers of 1000; `10 MiB` is a power of 1024."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise UnusableInput(f"'{size}' is not a size. Write it like 500kB, 10MB, 10MiB or 1.5GB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(round(float(number) * (1024 if binary else 1000) ** power, 0))


def format_size(count: int) -> str:
    return f"{_scaled(count)}B"


def format_flops(count: int) -> str:
    return _scaled(count).strip()


def _scaled(count: int) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {prefix}"
    return f"{count} "
