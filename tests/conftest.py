import shlex
import sys

import pytest

from tcc.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command line in this process, and gives its exit status, its output and its errors."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["tcc", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
