"""The ATen table: how each PyTorch operator is expressed in the IR. Importing a family's file registers its rules."""

from tcc.frontend.aten import (
    activations,
    arithmetic,
    factories,
    indexing,
    linear,
    movement,
    normalization,
    pooling,
    reductions,
    resampling,
    views,
)
from tcc.frontend.aten.table import RULES

__all__ = [
    "activations",
    "arithmetic",
    "factories",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "pooling",
    "reductions",
    "resampling",
    "supported_operators",
    "views",
]


def supported_operators() -> list[str]:
    """The operators with a rule of their own. Many more reach these through PyTorch's decompositions."""
    return sorted({name.partition(".")[0] for name in RULES})
