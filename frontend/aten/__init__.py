"""The ATen table: how each PyTorch operator is expressed in the IR. Each file here holds one family of rules."""

import importlib
import pkgutil

from tcc.frontend.aten.table import RULES

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")


def supported_operators() -> list[str]:
    """The operators with a rule of their own. Many more reach these through PyTorch's decompositions."""
    return sorted({name.partition(".")[0] for name in RULES})
