"""Times the compiler on graphs of 2,000 and 20,000 operators, with an empty cache, and checks their results."""

import argparse
import functools
import os
import resource
import tempfile
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

import tcc


def chain(x: Tensor, count: int) -> Tensor:
    for _ in range(count // 4):
        x = (x * 0.5 + 1).abs() - 0.25
    return x


def layers(x: Tensor, count: int) -> Tensor:
    weight = torch.eye(x.shape[1]).roll(1, 0) * 0.5
    for _ in range(count // 4):
        x = (x @ weight + x).softmax(1) * 2
    return x


def hourglass(x: Tensor, count: int) -> Tensor:
    """Every activation is kept until the way back, as in training."""
    saved, weight = [x], torch.eye(x.shape[1]).roll(1, 0)
    for _ in range(count // 3):
        saved.append(saved[-1] @ weight)
    return functools.reduce(lambda y, kept: torch.maximum(y @ weight, kept), reversed(saved))


def wide(x: Tensor, count: int) -> Tensor:
    """Every branch is alive at once."""
    return torch.cat([(x + number).abs() for number in range(count // 2)])


def fan_in(x: Tensor, count: int) -> Tensor:
    return functools.reduce(torch.maximum, [x * (number / count) for number in range(count // 2)])


def views(x: Tensor, count: int) -> Tensor:
    """Ends with a write through the whole chain."""
    view = y = x.clone()
    for _ in range(count // 4):
        view = view.t().unsqueeze(0).transpose(1, 2).select(0, 0)
    view[1:] += 1
    return y


def shuffles(x: Tensor, count: int) -> Tensor:
    """Views that do not cancel."""
    for _ in range(count // 2):
        x = x.t().reshape(x.shape)
    return x


GRAPHS: dict[str, Callable[[Tensor, int], Tensor]] = {
    graph.__name__: graph for graph in (chain, layers, hourglass, wide, fan_in, views, shuffles)
}


def _seconds() -> float:
    """Processor time, with the C compiler's, so that other work on the machine does not count."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def compile_and_check(name: str, count: int) -> list[float]:
    """The seconds spent in capturing, optimising, generating and building."""
    x, marks = torch.linspace(-2, 2, 24).reshape(4, 6), []
    module = tcc.compile(lambda x: GRAPHS[name](x, count), x, progress=lambda step: marks.append(_seconds()))
    times = [end - start for start, end in pairwise([*marks, _seconds()])]
    torch.testing.assert_close(module(x), GRAPHS[name](x, count))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS), help=f"of {', '.join(GRAPHS)}")
    parser.add_argument("--operators", type=int, default=20_000, help="of the larger graph")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TCC_CACHE_DIR"] = cache
        compile_and_check("layers", 4)  # pays for the imports and the runtime's build
        for name in arguments.graphs:
            small, large = (compile_and_check(name, arguments.operators // share) for share in (10, 1))
            steps = ", ".join(f"{a:.1f} → {b:.1f}" for a, b in zip(small, large, strict=True))
            print(
                f"{name}: {sum(small):.1f} s → {sum(large):.1f} s, {sum(large) / sum(small):.1f}× ({steps})", flush=True
            )


if __name__ == "__main__":
    main()
