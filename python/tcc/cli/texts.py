"""The text that a user hands over, in a file or on standard input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tcc.relay_ir.errors import TccError

_ENCODING = "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        with _decoding(f"'{path}'"):
            text = _checked(path.read_text(_ENCODING))
    except OSError as error:
        raise TccError(f"cannot read '{path}': {error.strerror}.\nCheck the path and its permissions.") from error
    if not text.strip():
        raise TccError(f"'{path}' holds no text.\nGive some that is like what the model will see.")
    return text


def read_input() -> str:
    """All of it, less the line's end that `echo` and editors add."""
    with _decoding("standard input"):
        return _checked(_input().read()).rstrip("\n")


def input_lines() -> Iterator[str]:
    """Those that are not blank, each as soon as it is whole."""
    with _decoding("standard input"):
        lines = _typed_lines() if sys.stdin and sys.stdin.isatty() else _input()
        yield from (_checked(line.rstrip()) for line in lines if line.strip())


def _typed_lines() -> Iterator[str]:
    """Ctrl-C drops the line so far, and Ctrl-D ends them."""
    if sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except (KeyboardInterrupt, EOFError) as key:
            print(file=sys.stderr)
            if isinstance(key, EOFError):
                return


def _input() -> io.TextIOBase:
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise TccError("standard input is closed.\nGive the prompt as an argument.")
    sys.stdin.reconfigure(encoding=_ENCODING, errors="strict", newline=None)
    return sys.stdin


def _checked(text: str) -> str:
    """UTF-16 without a byte order mark passes for UTF-8 that is full of zeros."""
    if "\0" in text:
        raise UnicodeError
    return text


@contextmanager
def _decoding(source: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise TccError(f"{source} is not text in UTF-8.\nSave it as plain text in that encoding.") from error
