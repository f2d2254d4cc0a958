"""Opens a saved folder as what it was: a module or a generator."""

from typing import Any

from tcc.module import check_threads, open_saved
from tcc.saved.reading import StrPath


def load(path: StrPath, *, threads: int | None = None) -> Any:
    """The `Module` or `Generator` that `save` or `tcc convert` wrote. It holds machine code, so it must be trusted."""
    module = open_saved(path, check_threads(threads))
    module._runnable()
    if "generator" not in module.bundle.manifest:
        return module
    from tcc.generation.generator import Generator

    return Generator(module)
