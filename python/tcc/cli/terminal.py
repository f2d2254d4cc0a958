"""Writes to the terminal. Text is never read as markup, because it holds users' paths, names and shapes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

_stdout = Console(soft_wrap=True)
_stderr = Console(soft_wrap=True, stderr=True)
_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


def say(text: str) -> None:
    _stdout.print(Text(text))


def report(level: str, message: str) -> None:
    _stderr.print(Text.assemble((f"{level}: ", _STYLES[level]), message))


@contextmanager
def progress(first_step: str) -> Iterator[Callable[[str], None]]:
    """Show the current step while the block runs, on a terminal only. Yields the function that names the next."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=_stderr, transient=True, disable=not _stderr.is_terminal) as display:
        task = display.add_task(first_step, total=None)
        yield lambda step: display.update(task, description=step)
