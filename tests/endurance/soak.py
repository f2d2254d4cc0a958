"""What a server does to tcc over months, in minutes. Each trial raises if it goes wrong. `make soak` runs them all."""

import argparse
import gc
import os
import random
import resource
import signal
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tcc
from tcc import cache
from tcc.saved.reading import check_checksums

X = torch.linspace(-3, 3, 64 * 32).reshape(64, 32)
# The allocator keeps some of what is freed.
SLACK_BYTES = 4 << 20


def model(width):
    torch.manual_seed(width)
    return nn.Sequential(nn.Linear(32, width), nn.Hardswish(), nn.Linear(width, 8)).requires_grad_(False)


def held():
    """Resident bytes, threads, descriptors and mappings."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    counts = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return np.array([resident, *counts, Path("/proc/self/maps").read_text().count(".tcc/")])


def growth(work, count):
    work(count // 10)
    before = held()
    work(count)
    grown = held() - before
    assert (grown <= [SLACK_BYTES, 0, 0, 0]).all(), grown
    return f"grew by {grown[0] >> 10} kB, {grown[1]} threads, {grown[2]} descriptors and {grown[3]} mappings"


def calls(folder, count=100_000):
    """From eight threads: four share a context, and four have their own."""
    module = tcc.compile(model(48), X, threads=2)

    def work(count):
        def caller(number):
            x, context = X + number, module if number % 2 else module.context(threads=1)
            together.wait()
            array, first = x.numpy(), context(x.numpy())
            torch.testing.assert_close(torch.from_numpy(first), eager(x))
            assert all(np.array_equal(context(array), first) for _ in range(count // 8))

        list(pool.map(caller, range(8)))

    eager, together = model(48), threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        return growth(work, count)


def loads(folder, count=1000):
    tcc.compile(model(48), X).save(folder / "m.tcc")
    expected = model(48)(X)

    def work(count):
        for _ in range(count):
            torch.testing.assert_close(tcc.load(folder / "m.tcc", threads=2)(X), expected)

    return growth(work, count)


def fork(function):
    """A process in a group of its own, so that its C compilers can be killed with it."""
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.setpgid(child, child)
    return child


def crowd(folder, count=8):
    """Processes compile one model into one empty cache, and save it under one name."""

    def build():
        tcc.compile(model(40), X).save(folder / "m.tcc")

    cache.trim(0)
    children = [fork(build) for _ in range(count)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * count
    torch.testing.assert_close(tcc.load(folder / "m.tcc")(X), model(40)(X))
    assert sorted(path.suffix for path in cache.entries()) == [".o", ".so"]
    return "one library was built"


def kills(folder, count=50):
    """Builds that go on to save without end are killed at random, and then done again."""
    saved, dice, previous = folder / "m.tcc", random.Random(0), 7
    tcc.compile(model(8), X)
    start = time.monotonic()
    tcc.compile(model(previous), X).save(saved)
    seconds, late = time.monotonic() - start, 0
    for width in range(100, 100 + count):

        def build(width=width):
            module = tcc.compile(model(width), X)
            while True:
                module.save(saved)

        child = fork(build)
        time.sleep(dice.uniform(0, 2 * seconds))
        os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        check_checksums(saved)
        result = tcc.load(saved)(X)
        late += (is_new := torch.allclose(result, model(width)(X), atol=1e-5))
        torch.testing.assert_close(result, model(width if is_new else previous)(X))
        (module := tcc.compile(model(width), X)).save(saved)
        torch.testing.assert_close(module(X), model(previous := width)(X))
    assert not list(folder.glob(".tcc-*/new"))
    return f"{count - late} died before their first save, and {late} after it"


def huge(folder, count=2**31 + 2**20):
    """A tensor of more than 2^31 elements, in 5 GB of memory."""
    x = torch.empty(count // 1024, 1024, dtype=torch.uint8)
    x.copy_(torch.arange(len(x))[:, None] % 251).add_(torch.arange(1024).to(torch.uint8))

    def function(x):
        return x.flip(0) + 3, x.amax(0), x[-1].sum()

    flipped, *rest = tcc.compile(function, x)(x)
    assert all(map(torch.equal, rest, (x.amax(0), x[-1].sum())))
    assert all(torch.equal(part.flip(0) + 3, flipped[len(x) - n - len(part) : len(x) - n]) for n, part in slices(x))
    return f"{x.numel():,} elements are right"


def slices(x):
    return ((start, x[start : start + 4096]) for start in range(0, len(x), 4096))


TRIALS = {trial.__name__: trial for trial in (calls, loads, crowd, kills, huge)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=f"of {', '.join(TRIALS)}, or as in kills=5")
    torch.set_num_threads(1)  # OpenMP's workers do not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCC_CACHE_DIR"] = f"{folder}/cache"
        for name, *count in (trial.split("=") for trial in parser.parse_args().trials):
            print(f"{name}: {TRIALS[name](Path(folder), *map(int, count))}", flush=True)


if __name__ == "__main__":
    main()
