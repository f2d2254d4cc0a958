"""The build cache builds each thing once, survives kills, stays within its size, and misses when anything differs."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcc
from tcc import TccError, cache
from tcc.codegen.c.machine import find_cpu
from tcc.codegen.c.toolchain import build_library, find_compiler

SOURCE = Path(__file__).with_name("rounds.c").read_text()
BUILDER = """
import os, signal, sys, time
from tcc.cache import cached

def build(path):
    path.write_text("half")
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    print("built", end=" ")
    time.sleep(0.3)
    path.write_text("whole")

print(cached("entry.so", build).read_text(), end=" ")
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCC_CACHE_DIR", str(tmp_path / "cache à part"))


def test_processes_share_one_build_even_after_a_kill():
    assert subprocess.run([sys.executable, "-c", BUILDER, "die"]).returncode == -signal.SIGKILL
    builders = [subprocess.Popen([sys.executable, "-c", BUILDER, "live"], stdout=subprocess.PIPE) for _ in range(8)]
    words = b"".join(builder.communicate()[0] for builder in builders).split()
    assert sorted(words) == [b"built"] + [b"whole"] * 8


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    def use(name, hours_ago=0):
        entry = cache.cached(name, lambda path: path.write_bytes(bytes(400_000)))
        os.utime(entry, (time.time() - hours_ago * 3600,) * 2)

    monkeypatch.setenv("TCC_CACHE_MB", "1")
    for name, hours_ago in (("a", 3), ("b", 2), ("a", 1), ("c", 0)):
        use(name, hours_ago)
    assert {path.name for path in cache.entries()} == {"a", "c"}


def test_the_key_covers_source_flags_features_and_compiler(monkeypatch):
    def name(source=SOURCE, **changes):
        return build_library(source, 1, replace(find_cpu(), **changes), lambda name, build: Path(name))

    names = [name(), name(SOURCE + " "), name(flags=()), name(features=frozenset())]
    assert name() == names[0]
    monkeypatch.setenv("CC", f"{find_compiler().command[0]} -g")
    assert len({*names, name()}) == 5


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library():
    with pytest.raises(TccError, match="planted"):
        build_library("#error planted\n", 2, find_cpu(), cache.cached)
    assert not [path for path in cache.entries() if path.suffix == ".so"]


@pytest.mark.parametrize("name", ['a"b', "it's `x` $(y),\\z\n", "$LIB"])
def test_any_folder_can_be_the_cache_and_a_new_one_is_private(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TCC_CACHE_DIR", str(tmp_path / name))
    assert tcc.compile(lambda x: x + 1, np.ones(4))(np.ones(4)).tolist() == [2] * 4
    assert (tmp_path / name).stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TCC_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(TccError, match="TCC_CACHE_DIR"):
        cache.cached("entry", Path.touch)
