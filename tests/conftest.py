import os
import shlex
import sys

import pytest

from tcc.cli import main

# Each core has a worker already, and threads that wait for each other on a busy core take far longer than one.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command line in this process, and gives its exit status, its output and its errors."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["tcc", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
