"""What a compilation asks of any target, apart from the machine that it is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any


@dataclass(frozen=True)
class Options:
    winograd: bool = True
    """Whether the schedules may use Winograd's convolution, which is faster and has larger weights."""
    pick: Callable[[Sequence[Any]], Any] = itemgetter(0)
    """Takes one of a kernel's configurations. They come best first, and every one is right."""
