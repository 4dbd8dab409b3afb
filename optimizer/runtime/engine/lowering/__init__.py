"""Says which kernels compute each op. Importing a module here registers its ops."""

from frostfold.runtime.engine.lowering import (
    attention,
    convolutions,
    elementwise,
    gathering,
    movement,
    norms,
    onednn,
    pooling,
    products,
    recurrent,
    resizing,
    views,
)

__all__ = [
    "attention",
    "convolutions",
    "elementwise",
    "gathering",
    "movement",
    "norms",
    "onednn",
    "pooling",
    "products",
    "recurrent",
    "resizing",
    "views",
]
