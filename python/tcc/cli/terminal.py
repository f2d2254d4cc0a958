"""Writes to the terminal. Text is never read as markup, because it holds users' paths, names and shapes.

rich is imported on first use, since that would delay a generator's first token.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    from rich.text import Text

    _console(stderr=False).print(Text(text))


def report(level: str, message: str) -> None:
    from rich.text import Text

    _console(stderr=True).print(Text.assemble((f"{level}: ", _STYLES[level]), inert(message)))


def inert(text: str) -> str:
    """With the characters that a terminal would obey spelled out, except for tabs and the ends of lines."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


@contextmanager
def progress(first_step: str) -> Iterator[Callable[[str], None]]:
    """Show the current step while the block runs, on a terminal only. Yields the function that names the next."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = _console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task(first_step, total=None)
        yield lambda step: display.update(task, description=step)


@cache
def _console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(soft_wrap=True, stderr=stderr)
