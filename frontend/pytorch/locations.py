"""Says which layer or line of the model is running, for error messages and the comments on kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LAYER: ContextVar[str | None] = ContextVar("layer", default=None)


@contextmanager
def inside(layer: str | None) -> Iterator[None]:
    """Attribute the operators called in this block to `layer`, or to the enclosing one if it is unknown."""
    token = LAYER.set(layer or LAYER.get())
    try:
        yield
    finally:
        LAYER.reset(token)
