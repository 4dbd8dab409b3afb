"""The strides, padding and groups of a convolution."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """Every tuple has one entry for each spatial dimension: a linear layer has none."""

    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] | None = ()  # None if it is "same" and uneven
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
